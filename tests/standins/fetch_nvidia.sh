#!/bin/sh
# Unpacks NVIDIA's headers and libraries from PyPI into a folder, for test_standin_layouts.py.
set -eu
folder=$1
fetch() {
    release=$1
    shift
    [ -d "$folder/$release" ] || uv pip install --quiet --no-deps --target "$folder/$release" "$@"
}
fetch 12.0 'nvidia-cuda-cupti-cu12==12.0.*'
fetch 12.9 'nvidia-cuda-cupti-cu12==12.9.*' nvidia-cuda-runtime-cu12 nvidia-cuda-nvcc-cu12
fetch 13.0 'nvidia-cuda-cupti==13.0.*' 'nvidia-cuda-nvrtc==13.0.*' 'nvidia-cuda-sanitizer-api==13.0.*'
fetch 13.5 'nvidia-cuda-cupti==13.5.*' 'nvidia-cuda-runtime==13.5.*' 'nvidia-cuda-crt==13.5.*' \
    'nvidia-nvml-dev==13.5.*' 'nvidia-nvtx==13.5.*'
