"""Fit SGLang to the ROCm image, with the changes that AMD makes: patch_sglang.py CHECKOUT 'gfx942;gfx950'"""

import re
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Edit:
    file: str
    pattern: str
    replacement: str
    places: int = 1

    def applied_to(self, text: str) -> str:
        edited, found = re.subn(self.pattern, self.replacement, text, flags=re.MULTILINE)
        if found != self.places:
            sys.exit(
                f"error: {self.file} has {found} of the {self.places} places to patch.\n"
                "  fix: use the SGLANG_COMMIT of docker/pins.env, or bring docker/rocm/patch_sglang.py up to date"
            )
        return edited


# Without aiter, SGLang calls vLLM's operation with six arguments. It takes four, and works in place.
NORM_IN_PLACE = Edit(
    "python/sglang/srt/layers/layernorm.py",
    r"^(?P<indent> +)out = .*\n +residual_out = .*\n(?P<addition> +if post_residual_addition .*\n.*\n)"
    r" +fused_add_rms_norm\(\s+out, x, residual_out, residual, (?P<rest>.*)\s+\)\s+return out, residual_out$",
    r"\g<addition>\g<indent>residual = residual.contiguous()\n"
    r"\g<indent>fused_add_rms_norm(x, residual, \g<rest>)\n\g<indent>return x, residual",
    places=2,
)
# transformers has come to register these names itself.
ASR_MAY_EXIST = Edit(
    "python/sglang/srt/configs/qwen3_asr.py", r'^(AutoConfig\.register\("\w+", \w+)\)$', r"\1, exist_ok=True)", places=2
)
# The image has no Rust, and verl does not use the gRPC server.
NO_RUST = Edit("python/pyproject.toml", r"^\[\[tool\.setuptools-rust\.ext-modules\]\]\n(?:[^\[\n].*\n)+", "")
# SGLang chooses the FP8 type once for a build. Here each GPU's pass of the compiler chooses its own.
FP8_BY_GPU = (
    Edit("sgl-kernel/include/utils.h", r"^#if HIP_FP8_TYPE_FNUZ(?=\n#include)", "#ifdef __gfx942__"),
    Edit("sgl-kernel/include/utils.h", r"^#if HIP_FP8_TYPE_E4M3(?=\n#include)", "#ifndef __gfx942__"),
)


def compile_for(targets: list[str]) -> Edit:
    flags = ", ".join(f'"--offload-arch={target}"' for target in targets)
    return Edit("sgl-kernel/setup_rocm.py", r'f"--amdgpu-target=\{amdgpu_target\}"', flags)


def patch(checkout: Path, targets: list[str]) -> None:
    for edit in (NORM_IN_PLACE, ASR_MAY_EXIST, NO_RUST, *FP8_BY_GPU, compile_for(targets)):
        path = checkout / edit.file
        path.write_text(edit.applied_to(path.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    patch(Path(sys.argv[1]), sys.argv[2].split(";"))
