# Needs Cog's command line 0.23.0 or later: 0.22.0 cannot build on CUDA 13.
build:
  gpu: true
  cuda: "13.0"
  python_version: "3.12"
  python_requirements: requirements.txt
  sdk_version: "0.23.1"
  # The image's Python is externally managed, and its scripts (pip, ninja) are not on PATH.
  # `scripts/rehearse` runs these steps with no Docker.
  run:
    # sdk_version leaves coglet free to move, and cogmill/serving/cog/bridge.py leans on its internals.
    - python -m pip install --break-system-packages --no-cache-dir coglet==0.23.1
    # Compile exllamav2's extension now, and put it where the library finds it without compiling again.
    - >-
      PATH="$(python -c "import sysconfig; print(sysconfig.get_path('scripts'))"):$PATH"
      TORCH_EXTENSIONS_DIR="$PWD/extensions"
      python -c "import shutil, sysconfig, exllamav2.ext as ext;
      shutil.copy(ext.ext_c.__file__, sysconfig.get_path('platlib'))"
      && rm -r extensions
    # llama.cpp for CUDA. NO_VMM keeps it from linking to the driver, which is not there during a build.
    # The other switches leave out what cogmill does not use. The package overrides -DLLAMA_BUILD_COMMON, so that one
    # is set in a file.
    - >-
      echo "set(LLAMA_BUILD_COMMON OFF)" >lean.cmake &&
      CMAKE_ARGS="-DGGML_CUDA=on -DGGML_CUDA_NO_VMM=on -DGGML_NATIVE=off -DLLAVA_BUILD=off
      -DGGML_CUDA_NCCL=off -DGGML_CUDA_FA_QUANTS=f16-f16 -DCMAKE_CUDA_ARCHITECTURES=$CUDAARCHS
      -DCMAKE_PROJECT_INCLUDE=$PWD/lean.cmake"
      python -m pip install --break-system-packages --no-cache-dir llama-cpp-python==0.3.38
predict: predict.py:Predictor
concurrency:
  max: 32
environment:
  # `cog predict` mounts the project at /src, so downloads and compiled kernels outlast the container.
  - HF_HUB_CACHE=/src/.cache/hub
  - TRITON_CACHE_DIR=/src/.cache/triton
  - XDG_CACHE_HOME=/src/.cache
  # The cards that exllamav2 and llama.cpp are compiled for. For a T4, add 7.5 and 75.
  - TORCH_CUDA_ARCH_LIST=8.0;8.6;8.9;9.0+PTX
  - CUDAARCHS=80;86;89;90
