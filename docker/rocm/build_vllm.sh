#!/usr/bin/env bash
# Compile vLLM for PYTORCH_ROCM_ARCH against the installed torch: build_vllm.sh TAG
set -euo pipefail
tag=${1:?a tag of vLLM}

source=$(mktemp --directory)
trap 'rm -rf "$source"' EXIT
git clone --depth=1 --branch="$tag" https://github.com/vllm-project/vllm.git "$source"
python3 -m pip install --requirement "$source/requirements/rocm.txt"

# An isolated build would compile against PyPI's torch. The build writes into the checkout, after which git would name
# the version as the next one's .dev0.
export VLLM_TARGET_DEVICE=rocm SETUPTOOLS_SCM_PRETEND_VERSION=${tag#v}
export CMAKE_PREFIX_PATH=$ROCM_PATH/lib/cmake MAX_JOBS=${BUILD_JOBS:-$(nproc)}
python3 -m pip install --no-build-isolation --no-deps "$source"

# vLLM requires tilelang, which is linked against a libz3 that only z3-solver's wheel has.
python3 -c 'import z3; print(z3.__path__[0] + "/lib")' >/etc/ld.so.conf.d/z3-solver.conf
ldconfig
