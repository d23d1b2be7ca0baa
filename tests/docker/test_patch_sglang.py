"""On files of the same shape as SGLang's. `make test-images` tries the two Python patches on SGLang's own."""

import runpy
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.docker.dockerfiles import DOCKER

NORM = """
def {name}(x, residual, post_residual_addition):
    out = empty_like(x)
    residual_out = empty_like(x)
    if post_residual_addition is not None:
        residual = residual + post_residual_addition
    fused_add_rms_norm(
        out, x, residual_out, residual, "weight", "epsilon"
    )
    return out, residual_out
"""
FILES = {
    "python/sglang/srt/layers/layernorm.py": NORM.format(name="plain") + NORM.format(name="gemma"),
    "python/sglang/srt/configs/qwen3_asr.py": 'AutoConfig.register("a", A)\nAutoConfig.register("b", B)\n',
    "python/pyproject.toml": '[[tool.setuptools-rust.ext-modules]]\npath = "p"\nbinding = "b"\n\n[tool.kept]\na = 1\n',
    "sgl-kernel/setup_rocm.py": 'flags = ["-O3", f"--amdgpu-target={amdgpu_target}"]\n',
    "sgl-kernel/include/utils.h": (
        '#if HIP_FP8_TYPE_FNUZ\n#include "fnuz.h"\n#else\n'
        '#if HIP_FP8_TYPE_E4M3\n#include "fn.h"\n#else\n#error\n#endif\n#endif\n'
    ),
    "sgl-kernel/include/fnuz.h": "fnuz",
    "sgl-kernel/include/fn.h": "fn",
}


def patch(checkout):
    command = [sys.executable, DOCKER / "rocm/patch_sglang.py", checkout, "gfx942;gfx950"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    checkout = tmp_path_factory.mktemp("sglang")
    for name, text in FILES.items():
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_text(text)
    assert (result := patch(checkout)).returncode == 0, result.stderr
    return checkout


class Tensor(str):
    def __add__(self, other):
        return Tensor(f"{self}+{other}")

    def contiguous(self):
        return f"contiguous({self})"


@pytest.mark.parametrize("name", ["plain", "gemma"])
def test_the_norm_calls_vllms_operation_in_place(patched, name):
    calls = []
    scope = {"fused_add_rms_norm": lambda *arguments: calls.append(arguments)}
    norm = runpy.run_path(patched / "python/sglang/srt/layers/layernorm.py", scope)[name]
    assert norm("x", Tensor("residual"), "more") == ("x", "contiguous(residual+more)")
    assert calls == [("x", "contiguous(residual+more)", "weight", "epsilon")]


def test_the_build_needs_no_rust_and_covers_both_gpus(patched):
    assert tomllib.loads((patched / "python/pyproject.toml").read_text()) == {"tool": {"kept": {"a": 1}}}
    flags = runpy.run_path(patched / "sgl-kernel/setup_rocm.py")["flags"]
    assert flags == ["-O3", "--offload-arch=gfx942", "--offload-arch=gfx950"]


@pytest.mark.skipif(not shutil.which("cpp"), reason="needs a C preprocessor")
@pytest.mark.parametrize(("gpu", "fp8"), [("gfx942", "fnuz"), ("gfx950", "fn")])
def test_each_gpu_gets_its_own_fp8_type(patched, gpu, fp8):
    command = ["cpp", "-P", "-DHIP_FP8_TYPE_FNUZ", f"-D__{gpu}__", patched / "sgl-kernel/include/utils.h"]
    assert subprocess.check_output(command, text=True).strip() == fp8


def test_a_checkout_that_a_patch_does_not_fit_stops_the_build(patched):
    result = patch(patched)
    assert result.returncode == 1 and "layernorm.py has 0 of the 2 places" in result.stderr
