"""Choose the parts of the tuned path for one model on one device, and fit them to it.

No parameter is added, moved or renamed, so sharding, checkpoints and weight sync see the model that they expect.
"""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig

from amdllm.kernels import contenders, gated_delta
from amdllm.kernels.attention import Packing, backends_for
from amdllm.kernels.choice import Chooser, from_every_rank
from amdllm.kernels.contenders import PLAIN, Sizes
from amdllm.kernels.experts import architecture_of
from amdllm.kernels.head import Passes
from amdllm.models.size import ModelSize, model_size
from amdllm.tuned_files.training import TrainingTiles
from amdllm.tuned_path.experts import WITH_TUNED_TILES, choose_experts
from amdllm.tuned_path.head import Score, Targets, fuse_head, score_with
from amdllm.tuned_path.layers import fuse_layers, fused_rotary
from amdllm.tuned_path.packing import Mixer, pack
from amdllm.tuned_path.support import Findings, Obstacles, logit_transform, obstacles_in
from amdllm.tuned_path.trial import try_parts

MODEL_PARTS = ("packed_attention", "fused_head")  # Without these, no part needs the trial.


class TunedModel:
    """`path` says what was chosen, and `notices` why a part that was wanted is not used. Every rank chooses alike."""

    def __init__(
        self,
        config: PretrainedConfig,
        wanted: Collection[str],
        dtype: torch.dtype,
        device: torch.device,
        trusts_code: bool = False,
        obstacles: Obstacles | None = None,  # Those that the job's settings put in the way.
    ) -> None:
        self.config, self.wanted, self.device = config, wanted, device
        self.path: dict[str, str] = {}
        self.mixer: Mixer | None = None
        self._passes: Passes | None = None
        self._layers: list[str] = []
        self._fused: dict[str, bool] = {}  # Of the parts that the memory plan counts on, whether each is in use.
        try:
            self.size: ModelSize | None = model_size(config.to_dict())
        except LookupError:
            self.size = None
        is_tried = self.size and any(part in wanted for part in MODEL_PARTS)
        self._findings = from_every_rank(try_parts(config, trusts_code))[0] if is_tried else Findings()
        unreadable = dict.fromkeys(MODEL_PARTS, "its sizes cannot be read from its config")
        self._obstacles: Obstacles = self._findings.obstacles | (obstacles_in(self.size) if self.size else unreadable)
        self._obstacles |= obstacles or {}
        sizes = replace(
            Sizes.of(config, dtype, device),
            has_sinks=self._findings.has_sinks,
            has_offset_norm=self._findings.offset_norm,
            logit_cap=self._logits[1],
        )
        self.chooser = Chooser(sizes, device.type != "cpu")

    @property
    def notices(self) -> list[str]:
        return self.chooser.notices

    @property
    def has_head(self) -> bool:
        return self._passes is not None

    def choose_mixer(self) -> bool:
        """Whether the model can take packed batches. If so, load it with `packed_implementations`, and call `pack`."""
        sizes, choose = self.chooser.sizes, self.chooser.choose
        if not self._may_use("packed_attention") or not (
            name := choose("Attention", contenders.attention_contenders(sizes))
        ):
            return False
        mixer, path = Mixer(backends_for(self.device)[name]), {"attention": f"packed, {name}"}
        if self.size and (layer := self.size.delta):
            convolution = choose("The convolution", contenders.convolution_contenders(sizes, layer), layer)
            rule = choose("The gated delta rule", contenders.rule_contenders(sizes, layer), layer)
            if not (convolution and rule):
                return False
            mixer.convolution = gated_delta.convolutions_for(self.device)[convolution]
            mixer.rule, path["gated delta"] = gated_delta.rules_for(self.device)[rule], rule
        self.mixer = mixer
        self.path |= path
        return True

    def pack(self, wrapped: nn.Module) -> None:
        assert self.mixer, "choose_mixer comes first"
        pack(wrapped, self.mixer)

    def fuse_layers(self, wrapped: nn.Module) -> None:
        if not self._may_use("fused_layers"):
            return
        kinds, by_kind = self._findings.layers, contenders.layer_contenders(self.chooser.sizes)
        self._layers = [kind for kind in kinds if self.chooser.choose(kind, by_kind[kind]) != PLAIN]
        fuse_layers(wrapped, self._layers, self._findings.offset_norm)
        self.path["layers"] = "fused"
        if len(self._layers) < len(kinds):
            self.path["layers"] = f"fused {' and '.join(self._layers)}" if self._layers else "transformers"
        self._fused["fused_layers"] = {*kinds} - {*self._layers} <= {"rotary"}  # A rotation keeps nothing either way.

    def fuse_experts(self, wrapped: nn.Module) -> None:
        if "fused_experts" not in self.wanted or not (self.size and self.size.experts):
            return
        if path := choose_experts(wrapped, self.chooser, TrainingTiles.delivered(architecture_of(self.device))):
            self.path["experts"] = path
            TrainingTiles.report_use(path == WITH_TUNED_TILES)
        if path and "fused_experts" not in self._obstacles:
            self._fused["fused_experts"] = path != "transformers"

    def share_of_planned_tokens(self, is_update: bool, is_checkpointed: bool) -> float:
        """The share of a planned micro-batch that fits in the same memory, now that some parts may have fallen back."""
        if not (size := self.size):
            return 1.0
        value_bytes = self.chooser.sizes.dtype.itemsize

        def token_bytes(parts: Collection[str]) -> int:
            if is_update:
                fused = "fused_layers" in parts, "fused_experts" in parts
                return sum(size.update_bytes(value_bytes, *fused, is_checkpointed))
            return size.working_bytes(value_bytes, "fused_experts" in parts)

        return min(token_bytes(self._fused) / token_bytes([part for part, is_on in self._fused.items() if is_on]), 1.0)

    def fuse_head(self, wrapped: nn.Module) -> None:
        if not self._may_use("fused_head"):
            return
        if not (name := self.chooser.choose("The fused head", contenders.head_contenders(self.chooser.sizes))):
            return
        if fuse_head(wrapped):
            self._passes, self.path["head"] = contenders.head_passes(self.device)[name](), "fused"
        else:
            self.notices.append("tuned_path.fused_head falls back: the head has a bias or an adapter.")

    def choose_shared_prompts(self) -> None:
        if self.mixer and self._may_use("shared_prompts"):
            check = partial(contenders.check_attention_at, self.chooser.sizes, self.mixer.attention, with_prefixes=True)
            if self.chooser.passes_everywhere("Attention to a shared prompt", check):
                self.path["prompts"] = "shared"

    def take(self, packing: Packing) -> None:
        """Say how the next batch is packed."""
        assert self.mixer
        self.mixer.packing = packing

    def score(self, targets: Targets) -> Score:
        assert self._passes
        return score_with(self._passes, targets, *self._logits)

    def running(self, wrapped: nn.Module) -> AbstractContextManager[Any]:
        """A block around the model's forward and backward passes."""
        return fused_rotary(wrapped) if "rotary" in self._layers else nullcontext()

    @cached_property
    def _logits(self) -> tuple[float, float]:
        return logit_transform(self.config.to_dict())

    def _may_use(self, part: str) -> bool:
        if part in self.wanted and part in self._obstacles:
            self.notices.append(f"tuned_path.{part} falls back: {self._obstacles[part]}.")
        return part in self.wanted and part not in self._obstacles
