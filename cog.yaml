build:
  gpu: true
  cuda: "13.0"
  python_version: "3.12"
  python_requirements: requirements.txt
  sdk_version: "0.23.1"
  run:
    # sdk_version leaves coglet free to move, and cogmill/serving/cog_bridge.py leans on its internals.
    - pip install coglet==0.23.1
    # Compile exllamav2's extension now, and put it where the library finds it without compiling again.
    - >-
      TORCH_CUDA_ARCH_LIST="8.0;8.6;8.9;9.0+PTX" TORCH_EXTENSIONS_DIR=/tmp/extensions
      python -c "import shutil, sysconfig, exllamav2.ext as ext;
      shutil.copy(ext.ext_c.__file__, sysconfig.get_path('platlib'))"
      && rm -r /tmp/extensions
    # llama.cpp for CUDA. NO_VMM keeps it from linking to the driver, which is not there during a build.
    - >-
      CMAKE_ARGS="-DGGML_CUDA=on -DGGML_CUDA_NO_VMM=on -DGGML_NATIVE=off -DCMAKE_CUDA_ARCHITECTURES=80;86;89;90"
      pip install --no-cache-dir llama-cpp-python==0.3.38
predict: predict.py:Predictor
concurrency:
  max: 32
environment:
  # `cog predict` mounts the project at /src, so downloads and compiled kernels outlast the container.
  - HF_HUB_CACHE=/src/.cache/hub
  - TRITON_CACHE_DIR=/src/.cache/triton
  - XDG_CACHE_HOME=/src/.cache
