"""How a checkpoint stores its experts, in the terms of vLLM's fused-MoE kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from amdllm.core.problems import Refusal, refusal

BITS = {"bfloat16": 16, "float16": 16, "fp8_w8a8": 8, "int8_w8a8": 8, "int8_w8a16": 8, "int4_w4a16": 4}
SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp8": "fp8_w8a8", "int8": "int8_w8a16", "int4": "int4_w4a16"}
USUAL_GROUP, SMALLEST_GROUP = 128, 32


@dataclass(frozen=True)
class Weights:
    dtype: str
    activations: str = "bfloat16"
    block_shape: tuple[int, int] | None = None  # The weights that share a scale. (0, G) is G of one row.
    per_channel: bool = False
    has_zero_points: bool = False

    @property
    def suits_aiter(self) -> bool:
        """Whether vLLM can run these experts on AITER's kernel."""
        return self.bits == 16 or self.dtype == "fp8_w8a8"

    @property
    def label(self) -> str | None:
        """The dtype in vLLM's file name. int8 activations have none, and share the file of 16-bit weights."""
        return self.dtype if self.dtype in ("fp8_w8a8", "int8_w8a16", "int4_w4a16") else None

    @property
    def bits(self) -> int:
        return BITS[self.dtype]

    @property
    def quantises_activations(self) -> bool:
        return self.dtype.endswith("a8")

    @property
    def group(self) -> int | None:
        return self.block_shape[1] if self.block_shape and not self.block_shape[0] else None

    @property
    def block_list(self) -> list[int] | None:
        """`block_shape` as a list, as vLLM and JSON take it."""
        return list(self.block_shape) if self.block_shape else None

    def with_blocks(self, sides: Sequence[int]) -> "Weights":
        key = "tune.block_shape"
        if not sides and self.bits != 4:
            return replace(self, block_shape=None, has_zero_points=False)
        if self.bits == 16:
            raise refusal(f"{self.dtype} weights have no scales.", key, fix="tune.dtype=fp8, or leave it out")
        whole = len(sides) == 2 and all(type(side) is int and side >= 0 for side in sides) and sides[1] > 0
        if not whole or bool(sides[0]) != self.quantises_activations:
            example = "[128,128]" if self.quantises_activations else "[0,128], for groups of 128"
            raise refusal(f"{list(sides)} is not a block of {self.dtype} weights.", key, fix=f"{key}={example}")
        return replace(self, block_shape=(sides[0], sides[1]), per_channel=False)

    def fitted_to(self, *sizes: int) -> "Weights":
        """Fit the scales to a layer's sizes as vLLM does: halve a group until it divides them, and refuse a block."""
        if not self.block_shape:
            return self
        rows, columns = self.block_shape
        while self.group and columns > SMALLEST_GROUP and any(size % columns for size in sizes):
            columns //= 2
        if uneven := [size for size in sizes if size % columns or size % (rows or 1)]:
            message = f"vLLM cannot load this layout: a rank's {uneven[0]} features are no whole blocks of {self}."
            raise refusal(message, "tune.tp", fix="a smaller tune.tp, or tune.expert_parallel=true")
        return replace(self, block_shape=(rows, columns))

    def __str__(self) -> str:
        scales = f" {list(self.block_shape)}" if self.block_shape else " by channel" if self.per_channel else ""
        return self.dtype + scales


def named_weights(name: str, activations: str) -> Weights:
    dtype = SHORT_NAMES.get(name.lower(), name.lower())
    if dtype not in BITS:
        fix = f"tune.dtype={'|'.join([*SHORT_NAMES, 'int8_w8a8'])}"
        raise refusal(f"The fused-MoE kernel has no '{name}' weights.", "tune.dtype", fix=fix)
    if BITS[dtype] == 16:
        return Weights(dtype, dtype)
    return Weights(dtype, activations, (0, USUAL_GROUP) if BITS[dtype] == 4 else None, dtype == "int8_w8a8")


def stored_weights(quantisation: Any, activations: str, model: str) -> Weights:
    """The weight format that the `quantization_config` of a config.json describes."""
    if not quantisation:
        return Weights(activations, activations)
    try:
        return replace(_read(quantisation), activations=activations)
    except _OtherKernel as other:
        raise for_another_kernel(model, str(other)) from None
    except (AttributeError, IndexError, KeyError, TypeError):
        raise _unfit(f"The quantization_config of {model} is not in a form that amdllm knows.") from None


def for_another_kernel(model: str, dtype: str) -> Refusal:
    return _unfit(f"The experts of {model} are {dtype} weights, which vLLM runs on another kernel that reads no file.")


class _OtherKernel(Exception):
    pass


def _unfit(message: str) -> Refusal:
    return refusal(message, "model", "tune.dtype", fix="use a checkpoint in bf16, fp8, int8 or int4, or set tune.dtype")


def _read(config: Mapping[str, Any]) -> Weights:
    match method := str(config.get("quant_method") or "modelopt" * ("quant_algo" in config)).lower():
        case "fp8":
            return Weights("fp8_w8a8").with_blocks(config.get("weight_block_size") or ())
        case "experts_int8":
            return Weights("int8_w8a16")
        case "gptq" | "awq" | "moe_wna16" | "auto-round":
            is_symmetric = config.get("sym", not config.get("zero_point", method == "awq"))
            return _integers(config.get("bits") or config["w_bit"], config.get("group_size"), is_symmetric)
        case "modelopt" if config["quant_algo"] == "FP8":
            return Weights("fp8_w8a8")
        case "compressed-tensors":
            return _compressed_tensors(list(config["config_groups"].values()))
        case "quark":
            return _quark(config["global_quant_config"])
        case "":
            raise KeyError("quant_method")
    raise _OtherKernel(config.get("quant_algo") or method)


def _integers(bits: int, group: int | None, is_symmetric: bool) -> Weights:
    if bits not in (4, 8) or not group or group < 0:
        raise _OtherKernel(f"ungrouped int{bits}" if bits in (4, 8) else f"int{bits}")
    return Weights(f"int{bits}_w{bits}a16", block_shape=(0, group), has_zero_points=not is_symmetric)


def _compressed_tensors(groups: list[Mapping[str, Any]]) -> Weights:
    scheme = next((group for group in groups if "expert" in str(group.get("targets")).lower()), groups[0])
    weights, inputs = scheme["weights"], scheme.get("input_activations")
    kind, bits = weights["type"], weights["num_bits"]
    if not inputs and kind == "int":
        return _integers(bits, weights.get("group_size"), weights.get("symmetric", True))
    if not inputs or (bits, inputs["num_bits"]) != (8, 8) or weights["strategy"] not in ("tensor", "channel", "block"):
        raise _OtherKernel(f"{kind} w{bits}a{inputs['num_bits'] if inputs else 16}")
    found = Weights("fp8_w8a8" if kind == "float" else "int8_w8a8", per_channel=weights["strategy"] == "channel")
    return found.with_blocks(weights.get("block_structure") or ())


def _quark(scheme: Mapping[str, Any]) -> Weights:
    weights, inputs = scheme["weight"], scheme.get("input_tensors")
    dtype = {"fp8_e4m3": "fp8_w8a8", "int8": "int8_w8a8"}.get(weights["dtype"])
    if not dtype or not inputs or weights["qscheme"] not in ("per_tensor", "per_channel"):
        raise _OtherKernel(f"Quark {weights['dtype']}")
    return Weights(dtype, per_channel=weights["qscheme"] == "per_channel")
