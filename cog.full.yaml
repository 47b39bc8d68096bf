# The full image: cog.yaml, with exllamav2, exllama, llama.cpp and flash-attn built. Use it with `cog build -f`.
# Needs Cog's command line 0.23.0 or later: 0.22.0 cannot build on CUDA 13.
build:
  gpu: true
  cuda: "13.0"
  python_version: "3.12"
  python_requirements: requirements.txt
  sdk_version: "0.23.1"
  # The image's Python is externally managed, and its scripts (pip, ninja) are not on PATH.
  # Each step stands alone, so delete any that you do not need. `scripts/rehearse -f` runs them with no Docker.
  run:
    # sdk_version leaves coglet free to move, and cogmill leans on its internals.
    - python -m pip install --break-system-packages --no-cache-dir coglet==0.23.1
    # Compile exllamav2's extension now, and put it where the library finds it without compiling again.
    - >-
      PATH="$(python -c "import sysconfig; print(sysconfig.get_path('scripts'))"):$PATH"
      TORCH_EXTENSIONS_DIR="$PWD/extensions"
      python -c "import shutil, sysconfig, exllamav2.ext as ext;
      shutil.copy(ext.ext_c.__file__, sysconfig.get_path('platlib'))"
      && rm -r extensions
    # The same for exllama, which pins releases from 2023, and imports what it has built by name.
    - >-
      python -m pip install --break-system-packages --no-cache-dir --no-deps exllama==0.1.0
      && mkdir -p extensions/exllama_ext &&
      PATH="$(python -c "import sysconfig; print(sysconfig.get_path('scripts'))"):$PATH"
      TORCH_EXTENSIONS_DIR="$PWD/extensions" PYTHONPATH="$PWD/extensions/exllama_ext"
      python -c "import shutil, sysconfig, exllama.cuda_ext as ext;
      shutil.copy(ext.exllama_ext.__file__, sysconfig.get_path('platlib'))"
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
      && python -c "import llama_cpp"
    # flash-attn has no official wheel for this torch, and this is by far the longest step. It leaves out the backward
    # pass, dropout and ALiBi, which no runtime here uses. It takes as many jobs as it finds 9 GB of free memory for.
    - >-
      python -m pip install --break-system-packages --no-cache-dir einops==0.8.2 wheel &&
      lean="-DFLASHATTENTION_DISABLE_BACKWARD -DFLASHATTENTION_DISABLE_DROPOUT -DFLASHATTENTION_DISABLE_ALIBI" &&
      PATH="$(python -c "import sysconfig; print(sysconfig.get_path('scripts'))"):$PATH"
      FLASH_ATTENTION_FORCE_BUILD=TRUE CPPFLAGS="$lean" NVCC_APPEND_FLAGS="$NVCC_APPEND_FLAGS $lean"
      python -m pip install --break-system-packages --no-cache-dir --no-build-isolation --no-deps --verbose
      flash-attn==2.8.3.post2
      && python -c "import flash_attn"
predict: predict.py:Predictor
concurrency:
  max: 32
# Cog writes these values with no quotes, so none may hold a space: COGMILL_LORA_HOSTS=replicate.delivery,hf.co
environment:
  # `cog predict` mounts the project at /src, so downloads and compiled kernels outlast the container.
  - HF_HUB_CACHE=/src/.cache/hub
  - TRITON_CACHE_DIR=/src/.cache/triton
  - XDG_CACHE_HOME=/src/.cache
  # The cards that the exllamas, llama.cpp and flash-attn are compiled for. Fewer make the build shorter.
  # For a T4, add 7.5 and 75 to the first two. flash-attn knows 80, which also serves 86 and 89, and 90, 100 and 120.
  - TORCH_CUDA_ARCH_LIST=8.0;8.6;8.9;9.0+PTX
  - CUDAARCHS=80;86;89;90
  - FLASH_ATTN_CUDA_ARCHS=80;90
