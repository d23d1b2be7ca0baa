"""verl's FSDP engines with the tuned path: packed attention, and a fused head on response tokens only."""

import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_device_id
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead, FSDPEngineWithValueHead

from amdllm.kernels.attention import Attention, Packing, backends_for
from amdllm.kernels.checks import check_attention, check_head
from amdllm.kernels.head import Passes, passes_for
from amdllm.problems import first_line
from amdllm.training import internals, tuned_model
from amdllm.training.tuned_model import Targets


class PackedAttention(FSDPEngineWithLMHead):
    """What the policy and the critic share. `path` and `notices` say what was chosen, and why."""

    packing: Packing  # Of the micro-batch in hand.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.path = {"attention": "verl"}
        self.notices: list[str] = []
        self.attention: Attention | None = None
        self.must_pad = False
        self.device = torch.device(get_device_id())
        self.dtype = PrecisionType.to_dtype((self.engine_config.mixed_precision or {}).get("param_dtype", "bf16"))

    def initialize(self) -> None:
        chosen_by_user = self.model_config.override_config.get("attn_implementation")
        implementation = chosen_by_user or self.choose_attention()
        self.path["attention"] = chosen_by_user or self.path["attention"]
        torch.manual_seed(self.engine_config.seed)  # verl would start a critic's head and any adapter unseeded.
        with internals.attention_implementation(self.model_config.hf_config, implementation):
            super().initialize()
        if self.attention:
            tuned_model.pack_attention(self.module, self.attention, lambda: self.packing)

    def choose_attention(self) -> str:
        if self.may_use("packed_attention"):
            config = self.model_config.hf_config
            heads, sliding = config.num_attention_heads, bool(getattr(config, "sliding_window", None))
            width = getattr(config, "head_dim", None) or config.hidden_size // heads
            shape = (heads, config.num_key_value_heads, width, sliding, self.dtype, self.device)
            for name, backend in backends_for(self.device).items():
                if self.passes_everywhere(f"{name} attention", partial(check_attention, backend, *shape)):
                    self.attention, self.path["attention"] = backend, f"packed, {name}"
                    return tuned_model.PACKED_ATTENTION
        if self.device.type != "cpu" and find_spec("flash_attn"):
            return "flash_attention_2"
        if self.use_ulysses_sp:
            raise RuntimeError("verl's Ulysses sequence parallelism needs flash-attn on a GPU")
        # Given a packed batch, SDPA would mask a square as wide as all of its sequences together.
        self.must_pad, self.path["attention"] = True, "verl, padded SDPA"
        return "sdpa"

    def may_use(self, feature: str) -> bool:
        if feature not in os.environ.get("AMDLLM_TUNED_PATH", "").split(","):
            return False
        if self.use_ulysses_sp:
            reason: str | None = "it does not cover Ulysses sequence parallelism"
        elif not self.use_remove_padding or self.must_pad:
            reason = "it needs packed batches"
        else:
            reason = None
        if reason := tuned_model.misfit(self.model_config.hf_config) or reason:
            self.notices.append(f"tuned_path.{feature} gives way to verl's path: {reason}.")
        return not reason

    def passes_everywhere(self, name: str, check: Callable[[], None]) -> bool:
        """Ranks must agree, or their modules would call FSDP's collectives in different orders."""
        failure = None
        try:
            check()
        except Exception as error:  # A missing build, a compiler error and a wrong result all mean the same here.
            failure = f"{type(error).__name__}: {first_line(error)}"
        failures: list[str | None] = [None] * dist.get_world_size()
        dist.all_gather_object(failures, failure)
        for rank, failure in enumerate(failures):
            if failure:
                self.notices.append(f"{name} failed its check on rank {rank} and is not used ({failure}).")
                return False
        return True

    def prepare_model_inputs(self, micro_batch: TensorDict) -> tuple[dict, dict]:
        if self.must_pad:
            tu.assign_non_tensor(micro_batch, use_remove_padding=False)
        inputs, output_args = super().prepare_model_inputs(micro_batch)
        if self.attention:
            offsets = micro_batch["input_ids"].offsets()
            if output_args["pad_size"]:
                offsets = torch.cat([offsets, offsets[-1:] + output_args["pad_size"]])
            self.packing = Packing.of(offsets)
        return inputs, output_args


# An engine registered for a vendor is preferred to verl's own, which is registered for the device alone.
on_gpus = partial(EngineRegistry.register, backend=["fsdp", "fsdp2"], device="cuda", vendor=["amd", "nvidia"])


@on_gpus(model_type="value_model")
class CriticEngine(PackedAttention, FSDPEngineWithValueHead):
    pass


@on_gpus(model_type="language_model")
class PolicyEngine(PackedAttention):
    passes: Passes | None = None

    def initialize(self) -> None:
        super().initialize()
        self.path["head"] = "verl"
        if self.model_config.use_fused_kernels or not self.may_use("fused_head"):
            return
        width = self.model_config.hf_config.hidden_size
        if not self.passes_everywhere(
            "The fused head", lambda: check_head(passes_for(self.device), width, self.dtype, self.device)
        ):
            return
        if tuned_model.fuse_head(self.module):
            self.passes, self.path["head"] = passes_for(self.device), "fused"
        else:
            self.notices.append("tuned_path.fused_head gives way to verl's path: the head has a bias or an adapter.")

    def prepare_model_inputs(self, micro_batch: TensorDict) -> tuple[dict, dict]:
        inputs, output_args = super().prepare_model_inputs(micro_batch)
        needs_logits = _asks(micro_batch, "distillation_use_topk") or _asks(micro_batch, "calculate_sum_pi_squared")
        if self.passes and not needs_logits:
            positions = _response_positions(micro_batch)
            labels, temperature = output_args["input_ids_rmpad_rolled"], output_args["temperature_rmpad"]
            targets = Targets(positions, labels[positions], temperature[positions])
            inputs["score"] = tuned_model.score_with(self.passes, targets, self.model_config.hf_config)
            output_args["positions"] = positions
        return inputs, output_args

    def prepare_model_outputs(
        self, output: Any, output_args: dict, micro_batch: TensorDict, logits_processor_func: Callable | None
    ) -> dict:
        if "positions" not in output_args:
            return super().prepare_model_outputs(output, output_args, micro_batch, logits_processor_func)
        input_ids = micro_batch["input_ids"]

        def for_every_token(values: torch.Tensor) -> torch.Tensor:
            spread = values.new_zeros(len(input_ids.values())).index_copy(0, output_args["positions"], values)
            return torch.nested.nested_tensor_from_jagged(spread, input_ids.offsets())

        log_probs, entropy = output
        outputs = {"log_probs": for_every_token(log_probs)}
        if _asks(micro_batch, "calculate_entropy"):
            outputs["entropy"] = for_every_token(entropy)
        return outputs


def _asks(micro_batch: TensorDict, flag: str) -> bool:
    return tu.get_non_tensor_data(micro_batch, flag, default=False)


def _response_positions(micro_batch: TensorDict) -> torch.Tensor:
    """Responses end their sequences, and each of their tokens is predicted at the position before it."""
    sequence_ends, response_offsets = micro_batch["input_ids"].offsets()[1:], micro_batch["responses"].offsets()
    count = len(micro_batch["responses"].values())
    prompt_tokens_so_far = sequence_ends - response_offsets[1:]
    shift = (prompt_tokens_so_far - 1).repeat_interleave(response_offsets.diff(), output_size=count)
    return torch.arange(count, device=shift.device) + shift
