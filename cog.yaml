# The quick image, which compiles nothing. cog.full.yaml has every runtime built: keep the two in step.
# Needs Cog's command line 0.23.0 or later: 0.22.0 cannot build on CUDA 13.
build:
  gpu: true
  cuda: "13.0"
  python_version: "3.12"
  python_requirements: requirements.txt
  sdk_version: "0.23.1"
  run:
    # sdk_version leaves coglet free to move, and cogmill leans on its internals.
    - python -m pip install --break-system-packages --no-cache-dir coglet==0.23.1
predict: predict.py:Predictor
concurrency:
  max: 32
# Cog writes these values with no quotes, so none may hold a space: COGMILL_LORA_HOSTS=replicate.delivery,hf.co
environment:
  # `cog predict` mounts the project at /src, so downloads and compiled kernels outlast the container.
  - HF_HUB_CACHE=/src/.cache/hub
  - TRITON_CACHE_DIR=/src/.cache/triton
  - XDG_CACHE_HOME=/src/.cache
