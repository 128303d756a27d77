schema_version: 1

context:
  version: "0.3.0"

package:
  name: xeus-distributed
  version: ${{ version }}

# A feedstock replaces this with the release's url and sha256.
source:
  path: ..

build:
  number: 0
  skip:
    - not linux
    - match(python, "<3.11")
  script:
    - >-
      cmake -B build -G Ninja ${CMAKE_ARGS}
      -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG
      -DCMAKE_INSTALL_PREFIX="$PREFIX" -DCMAKE_PREFIX_PATH="$PREFIX" -DPython_EXECUTABLE="$PYTHON"
      -DXDIST_SITE_PACKAGES="${SP_DIR#$PREFIX/}" -DXDIST_REQUIRE_GPU_HEADERS=ON
    - cmake --build build --parallel "$CPU_COUNT"
    - cmake --install build

requirements:
  build:
    - ${{ compiler("cxx") }}
    - ${{ stdlib("c") }}
    - cmake
    - ninja
  host:
    - python
    - cppzmq
    - nlohmann_json
    - pybind11
    - pybind11-abi
    - xeus
    - xeus-python 0.18.*
    - xeus-zmq
    - zeromq
    - zlib
    - fmt
    - xxhash
    - cuda-nvml-dev
  run:
    - python
    - cloudpickle >=3.0
    - ipython >=7.34
    - xeus-python 0.18.*
  # Only the headers of these are used, and a pin on fmt would conflict with torch's. NVML is loaded where it exists.
  ignore_run_exports:
    from_package:
      - cuda-nvml-dev
      - fmt
      - xxhash

tests:
  - python:
      imports:
        - xeus_distributed._core
      pip_check: false
  - script:
      - xdistributed --version
      - xeus-distributed --version
      - test -f "$PREFIX/share/jupyter/kernels/xdistributed/kernel.json"

about:
  summary: A Jupyter kernel that runs a notebook cell on several GPUs
  description: |
    The xdistributed kernel, and an IPython extension with the same magics. A %%distributed cell runs
    on freshly spawned ranks, gets the notebook's definitions and data, and streams each rank's output.
  license: BSD-3-Clause
  license_file: LICENSE
