"""verl's FSDP engines with the tuned path. Each part is checked and timed on the device before it is used."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any

import torch
from tensordict import TensorDict
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_device_id
from verl.utils.torch_dtypes import PrecisionType
from verl.utils.ulysses import slice_input_tensor
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead, FSDPEngineWithValueHead

from amdllm.kernels.attention import Attention, Packing, backends_for
from amdllm.kernels.choice import Chooser
from amdllm.kernels.contenders import (
    PLAIN,
    Sizes,
    attention_contenders,
    check_attention_at,
    head_contenders,
    head_passes,
    layer_contenders,
    optimizer_contenders,
)
from amdllm.kernels.experts import architecture_of
from amdllm.kernels.experts_model import WITH_TUNED_TILES, choose_experts
from amdllm.kernels.head import Passes
from amdllm.models.routing import expert_blocks
from amdllm.models.size import expert_count, model_size
from amdllm.patches.verl_workers import (
    ENGINE_OVERRIDES,
    SYNCED_WEIGHTS,
    OptionalOffload,
    attention_implementation,
    experts_kept_packed,
    with_checkpoint_names,
)
from amdllm.rl.config import is_wanted
from amdllm.rl.fast import losses
from amdllm.rl.fast.micro_batches import GroupedMicroBatches
from amdllm.rl.fast.model import (
    PACKED_ATTENTION,
    Targets,
    fuse_head,
    fuse_layers,
    fused_rotary,
    pack_attention,
    score_with,
    unsupported_reason,
)
from amdllm.rl.fast.replay import ROUTES, RouterReplay
from amdllm.rl.fast.shared_prompts import samples_of, share_prompts
from amdllm.rl.planning.speed import PACKED_SYNC_BYTES
from amdllm.tuned_files.training import delivered_tiles, report_use

ASSUMED = "The plan assumed {}. If the GPU runs out of memory, add tuned_path.{}=false."


class TunedEngine(OptionalOffload, FSDPEngineWithLMHead):
    """The base of the policy's and the critic's engines. `path` and `notices` say what was chosen, and why."""

    fuses = True
    optimizer_config: Any
    packing: Packing  # Of the current micro-batch.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for patch in ENGINE_OVERRIDES:
            if any(map(is_wanted, patch.speeds_up)):
                patch.require()
        super().__init__(*args, **kwargs)
        self.path = {"attention": "verl"}
        self.notices: list[str] = []
        self.attention: Attention | None = None
        self.fused_layers: list[str] = []
        self.seconds: dict[str, dict[str, float]] = {}  # The times of each operation's contenders.
        self.must_pad = False
        self.device = torch.device(get_device_id())
        is_kept = is_wanted("resident_reference") and not self.engine_config.param_offload
        self.stays_on_device = is_kept or self.device.type == "cpu"
        self.dtype = PrecisionType.to_dtype((self.engine_config.mixed_precision or {}).get("param_dtype", "bf16"))

    @cached_property
    def chooser(self) -> Chooser:
        sizes = Sizes.of(self.model_config.hf_config, self.dtype, self.device)
        return Chooser(sizes, self.device.type != "cpu", self.notices, self.seconds)

    @property
    def has_experts(self) -> bool:
        return bool(expert_blocks(self.module) and expert_count(self.model_config.hf_config.to_dict()))

    def initialize(self) -> None:
        chosen_by_user = self.model_config.override_config.get("attn_implementation")
        implementation = chosen_by_user or self.choose_attention()
        self.path["attention"] = chosen_by_user or self.path["attention"]
        self.choose_optimizer()
        torch.manual_seed(self.engine_config.seed)  # verl would start a critic's head and any adapter unseeded.
        with attention_implementation(self.model_config.hf_config, implementation):
            super().initialize()
        if self.attention:
            pack_attention(self.module, self.attention, lambda: self.packing)
            self.choose_layers()
        self.choose_experts()

    def choose_optimizer(self) -> None:
        steps_here = not (self.engine_config.forward_only or self.engine_config.offload_policy)
        if not (self.fuses and steps_here and is_wanted("fused_optimizer")):
            return
        config, given = self.optimizer_config, {**(self.optimizer_config.override_optimizer_config or {})}
        is_adamw = (config.optimizer_impl, config.optimizer) == ("torch.optim", "AdamW")
        is_open = is_adamw and given.keys().isdisjoint({"fused", "foreach"})
        if is_open and self.chooser.choose("AdamW", optimizer_contenders(self.chooser.sizes)) != PLAIN:
            self.optimizer_config = replace(config, override_optimizer_config=given | {"fused": True})
            self.path["optimizer"] = "fused"

    def choose_layers(self) -> None:
        if not self.fuses or self.model_config.use_liger or not self.may_use("fused_layers"):
            return
        layers = layer_contenders(self.chooser.sizes)
        self.fused_layers = [name for name in layers if self.chooser.choose(name, layers[name]) != PLAIN]
        fuse_layers(self.module, self.fused_layers)
        if len(self.fused_layers) == len(layers):
            self.path["layers"] = "fused"
            return
        self.path["layers"] = f"fused {' and '.join(self.fused_layers)}" if self.fused_layers else "verl"
        self.notices.append(ASSUMED.format("fused layers", "fused_layers"))

    def choose_experts(self) -> None:
        is_chosen = self.model_config.use_liger or "_experts_implementation" in self.model_config.override_config
        if not (self.fuses and is_wanted("fused_experts")) or is_chosen:
            return
        if path := choose_experts(self.module, self.chooser, delivered_tiles(architecture_of(self.device))):
            self.path["experts"] = path
            report_use(path == WITH_TUNED_TILES)
        if path == "transformers" and not unsupported_reason(self.model_config.hf_config):
            self.notices.append(ASSUMED.format("fused experts", "fused_experts"))

    def choose_attention(self) -> str:
        if self.may_use("packed_attention") and (
            name := self.chooser.choose("Attention", attention_contenders(self.chooser.sizes))
        ):
            self.attention, self.path["attention"] = backends_for(self.device)[name], f"packed, {name}"
            return PACKED_ATTENTION
        if self.device.type != "cpu" and find_spec("flash_attn"):
            return "flash_attention_2"
        if self.use_ulysses_sp:
            raise RuntimeError("verl's Ulysses sequence parallelism needs flash-attn on a GPU")
        # Given a packed batch, SDPA would mask a square as wide as all of its sequences together.
        self.must_pad, self.path["attention"] = True, "verl, padded SDPA"
        return "sdpa"

    def may_use(self, feature: str) -> bool:
        if not is_wanted(feature):
            return False
        if self.use_ulysses_sp:
            reason: str | None = "it does not cover Ulysses sequence parallelism"
        elif not self.use_remove_padding or self.must_pad:
            reason = "it needs packed batches"
        else:
            reason = None
        if reason := unsupported_reason(self.model_config.hf_config) or reason:
            self.notices.append(f"tuned_path.{feature} falls back to verl's path: {reason}.")
        return not reason

    def forward_backward_batch(self, *args: Any, **kwargs: Any) -> Any:
        with fused_rotary(self.model_config.hf_config) if "rotary" in self.fused_layers else nullcontext():
            return super().forward_backward_batch(*args, **kwargs)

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
class CriticEngine(TunedEngine, FSDPEngineWithValueHead):
    pass


@on_gpus(model_type="language_model")
class PolicyEngine(TunedEngine, GroupedMicroBatches):
    passes: Passes | None = None
    replay: RouterReplay | None = None

    def initialize(self) -> None:
        SYNCED_WEIGHTS.require()
        super().initialize()
        self.choose_head()
        if self.passes and self.attention and is_wanted("shared_prompts") and not self.pad_to_length:
            check = partial(check_attention_at, self.chooser.sizes, self.attention, with_prefixes=True)
            if self.chooser.passes_everywhere("Attention to a shared prompt", check):
                self.path["prompts"] = "shared"
        if _replay_mode(self.engine_config) == "R3":
            self.replay = RouterReplay(self.module, model_size(self.model_config.hf_config.to_dict()))
            self.path["routing"] = "replayed"

    def forward_backward_batch(self, data: TensorDict, *args: Any, **kwargs: Any) -> Any:
        """As in verl, the reference model routes for itself. With LoRA, that is this model without its adapter."""
        if not self.replay or _has_flag(data, "no_lora_adapter"):
            return super().forward_backward_batch(data.exclude(ROUTES) if ROUTES in data else data, *args, **kwargs)
        with self.replay.applied_to(data):
            return super().forward_backward_batch(data, *args, **kwargs)

    def get_per_tensor_param(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        with experts_kept_packed(self.model_config.hf_config, int(os.environ.get(PACKED_SYNC_BYTES, 0))):
            weights, peft_config = super().get_per_tensor_param(*args, **kwargs)
        if self.device.type == "cpu":  # The rollout is transformers too.
            return weights, peft_config
        return with_checkpoint_names(weights, self.model_config.hf_config.model_type), peft_config

    def shares_prompts_of(self, batch: TensorDict) -> bool:
        return "prompts" in self.path and not _needs_logits(batch)

    def choose_head(self) -> None:
        self.path["head"] = "verl"
        if self.model_config.use_fused_kernels or not self.may_use("fused_head"):
            return
        if not (name := self.chooser.choose("The fused head", head_contenders(self.chooser.sizes))):
            return
        if fuse_head(self.module):
            self.passes, self.path["head"] = head_passes(self.device)[name](), "fused"
        else:
            self.notices.append("tuned_path.fused_head falls back to verl's path: the head has a bias or an adapter.")

    def prepare_model_inputs(self, micro_batch: TensorDict) -> tuple[dict, dict]:
        inputs, output_args = super().prepare_model_inputs(micro_batch)
        shared = None
        if self.passes and not _needs_logits(micro_batch):
            positions = _response_positions(micro_batch)
            labels, temperature = output_args["input_ids_rmpad_rolled"], output_args["temperature_rmpad"]
            targets = Targets(positions, labels[positions], temperature[positions])
            if self.shares_prompts_of(micro_batch) and (shared := share_prompts(samples_of(micro_batch), self.device)):
                inputs |= {name: inputs[name][:, shared.tokens] for name in ("input_ids", "position_ids")}
                self.packing, targets = shared.packing, replace(targets, positions=shared.predicting)
            inputs["score"] = score_with(self.passes, targets, self.model_config.hf_config)
            output_args["positions"] = positions
        if self.replay and ROUTES in micro_batch:
            routes = micro_batch[ROUTES]
            self.replay.load(routes.values()[shared.tokens] if shared else self._as_inputs(routes, output_args))
        return inputs, output_args

    def _as_inputs(self, routes: torch.Tensor, output_args: dict) -> torch.Tensor:
        """Pad and slice the routes as verl has the tokens."""
        if "pad_size" not in output_args:
            return pad_sequence(list(routes.unbind()), batch_first=True).flatten(0, 1)
        packed = functional.pad(routes.values(), (0, 0, 0, 0, 0, output_args["pad_size"]))
        return slice_input_tensor(packed, dim=0, padding=False) if self.use_ulysses_sp else packed

    def prepare_model_outputs(
        self, output: Any, output_args: dict, micro_batch: TensorDict, logits_processor_func: Callable | None
    ) -> dict:
        if "positions" in output_args:
            outputs = _for_every_token(output, output_args["positions"], micro_batch)
        else:
            outputs = super().prepare_model_outputs(output, output_args, micro_batch, logits_processor_func)
        is_update = torch.is_grad_enabled() and "old_log_probs" in micro_batch and "log_probs" in outputs
        if is_update and is_wanted("reuse_log_probs"):
            losses.fill_old_log_probs(micro_batch, outputs["log_probs"].values()[_response_positions(micro_batch)])
        return outputs


def _for_every_token(
    scores: tuple[torch.Tensor, torch.Tensor], positions: torch.Tensor, micro_batch: TensorDict
) -> dict:
    input_ids = micro_batch["input_ids"]

    def spread(values: torch.Tensor) -> torch.Tensor:
        everywhere = values.new_zeros(len(input_ids.values())).index_copy(0, positions, values)
        return torch.nested.nested_tensor_from_jagged(everywhere, input_ids.offsets())

    log_probs, entropy = scores
    outputs = {"log_probs": spread(log_probs)}
    if _has_flag(micro_batch, "calculate_entropy"):
        outputs["entropy"] = spread(entropy)
    return outputs


def _replay_mode(engine_config: Any) -> str:
    """verl's FSDP config has the field but no default in its YAML, so a mode that is set arrives as a mapping."""
    replay = engine_config.router_replay
    return replay["mode"] if isinstance(replay, Mapping) else replay.mode


def _needs_logits(batch: TensorDict) -> bool:
    return _has_flag(batch, "distillation_use_topk") or _has_flag(batch, "calculate_sum_pi_squared")


def _has_flag(micro_batch: TensorDict, flag: str) -> bool:
    return tu.get_non_tensor_data(micro_batch, flag, default=False)


def _response_positions(micro_batch: TensorDict) -> torch.Tensor:
    """The packed positions that predict a response token: each is the one before its token."""
    sequence_ends, response_offsets = micro_batch["input_ids"].offsets()[1:], micro_batch["responses"].offsets()
    count = len(micro_batch["responses"].values())
    prompt_tokens_so_far = sequence_ends - response_offsets[1:]
    shift = (prompt_tokens_so_far - 1).repeat_interleave(response_offsets.diff(), output_size=count)
    return torch.arange(count, device=shift.device) + shift
