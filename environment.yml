name: xeus-distributed
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Build
  - python=3.12
  - xeus-python=0.18
  - pybind11
  - nlohmann_json
  - cppzmq
  - zeromq
  - doctest
  - cxx-compiler
  - cmake
  - ninja
  - cuda-nvml-dev
  - cuda-cudart-dev
  - cuda-crt
  - nccl
  # Run
  - cloudpickle
  - jupyterlab
  - ipywidgets
  # Examples. The solver picks a CUDA build of pytorch where there is a driver; 2.10 is the newest that fits jax.
  - pytorch=2.10
  - jax
  - accelerate
  - keras
  - lightning
  - transformers
  - matplotlib-base
  - pandas
  - scikit-learn
  - tqdm
  # Tests, benchmark and linters
  - ipykernel
  - ipyparallel
  - jupyter_kernel_test
  - nbclient
  - playwright-python
  - psutil
  - pytest
  - pytest-xdist
  - pytest-timeout
  - clang-tools
  - mypy
  - ruff
