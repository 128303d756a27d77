find_package(doctest REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS test_*.cpp)
add_executable(core_tests main.cpp fake_launcher.cpp ${sources})
set_source_files_properties(main.cpp test_gpu_api.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(core_tests PRIVATE xdist_core doctest::doctest)
target_include_directories(core_tests SYSTEM PRIVATE "${CUDART_INCLUDE_DIR}" "${CUDA_CRT_INCLUDE_DIR}" "${NCCL_INCLUDE_DIR}")
target_compile_definitions(core_tests PRIVATE XDIST_AGENT="$<TARGET_FILE:xdistributed-agent>")
# The tests are quick to run and slow to optimise.
target_compile_options(core_tests PRIVATE -O0)
add_dependencies(core_tests xdistributed-agent)
add_test(NAME core COMMAND core_tests)

# Stand-ins for NVIDIA's libraries, built against their real headers.
foreach(mock IN ITEMS "nvml;nvidia-ml;1" "cudart;cudart;13" "nccl;nccl;2" "cuda;cuda;1")
    list(POP_FRONT mock source name version)
    add_library(mock_${source} SHARED mocks/${source}.cpp)
    target_include_directories(mock_${source} PRIVATE "${PROJECT_SOURCE_DIR}/src")
    target_include_directories(mock_${source} SYSTEM PRIVATE
        "${NVML_INCLUDE_DIR}" "${CUDART_INCLUDE_DIR}" "${CUDA_CRT_INCLUDE_DIR}" "${NCCL_INCLUDE_DIR}")
    set_target_properties(mock_${source} PROPERTIES
        OUTPUT_NAME ${name} SOVERSION ${version} CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY mocks)
endforeach()

foreach(mock IN ITEMS slow_disk no_locks)
    add_library(mock_${mock} SHARED mocks/${mock}.cpp)
    set_target_properties(mock_${mock} PROPERTIES
        OUTPUT_NAME ${mock} CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY mocks)
endforeach()
