# For local builds. On conda-forge its own pinning sets these.
python: ["3.12"]
cxx_compiler: [gxx]
cxx_compiler_version: ["15"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.28"]
