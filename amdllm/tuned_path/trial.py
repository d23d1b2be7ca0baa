"""Find which parts of the tuned path compute a model rightly, by running a narrow copy of it with and without each.

This tries how the parts fit the model's code, in float32 on the CPU. The GPU's kernels have checks of their own.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, PretrainedConfig

from amdllm.core.cache import cached_on_disk
from amdllm.core.problems import first_line
from amdllm.kernels.attention import Packing, padded_sdpa
from amdllm.kernels.head import pytorch_passes
from amdllm.patches.transformers import ATTENTION_CHOICE, without_gpu_kernels
from amdllm.tuned_path.head import Targets, fuse_head, score_with
from amdllm.tuned_path.layers import WITHOUT_TRITON, Operations, fuse_layers, fused_rotary
from amdllm.tuned_path.packing import Mixer, pack, packed_implementations
from amdllm.tuned_path.small_model import VOCABULARY, small_model
from amdllm.tuned_path.support import Findings, logit_transform

PREFIX, RESTS = 6, (7, 3)  # Longer than the narrow copy's sliding window.
TOLERANCE = 1e-3  # Of the logits' norm. Rounding stays under a tenth of it.
UNSTEADY_SETTINGS = ("_name_or_path", "dtype", "transformers_version")


def try_parts(config: PretrainedConfig, trusts_code: bool = False) -> Findings:
    if not type(config).__module__.startswith("transformers.") or (trusts_code and hasattr(config, "auto_map")):
        return _findings(config, trusts_code)  # The user's code may have changed since the last trial.
    settings = {name: value for name, value in config.to_dict().items() if name not in UNSTEADY_SETTINGS}
    subject = "trial", type(config).__module__, settings, transformers.__version__
    return cached_on_disk(subject, partial(_findings, config, False), lambda found: found.has_run)


def try_parts_of(settings: Mapping[str, Any]) -> Findings:
    """For the plan, which has only the contents of config.json."""
    return try_parts(AutoConfig.for_model(**settings))


@torch.no_grad()
def _findings(config: PretrainedConfig, trusts_code: bool) -> Findings:
    with without_gpu_kernels(config), torch.autocast("cpu", enabled=False):
        try:
            trial = _Trial(small_model(config, trusts_code))
        except Exception as error:  # A family's own code may raise anything.
            reason = f"a narrow copy of the model could not be run ({type(error).__name__}: {first_line(error)})"
            return Findings(dict.fromkeys(("packed_attention", "fused_head"), reason), has_run=False)
        failures = {"fused_head": _failure(trial.head), "packed_attention": _failure(trial.packing)}
        if not failures["packed_attention"]:
            failures["shared_prompts"] = _failure(trial.prefix)
        offsets = [each for each in (False, True) if not _failure(partial(trial.layers, "RMSNorm", each))]
        offset_norm, layers = any(offsets), ["RMSNorm"] * bool(offsets)
        layers += ["SwiGLU"] * (not _failure(partial(trial.layers, "SwiGLU", offset_norm, *layers)))
        layers += ["rotary"] * (not _failure(trial.rotary))
        failures["fused_layers"] = None if layers else "none of the model's layers is of a kind that is fused"
    obstacles = {part: failure for part, failure in failures.items() if failure}
    return Findings(obstacles, tuple(layers), offset_norm, trial.has_sinks)


def _failure(attempt: Callable[[], tuple[Tensor, Tensor]]) -> str | None:
    try:
        actual, expected = attempt()
        error = float((actual - expected).norm() / expected.norm())
    except NotImplementedError as cause:
        return str(cause)
    except Exception as cause:
        return f"it fails on a narrow copy of the model ({type(cause).__name__}: {first_line(cause)})"
    return None if error < TOLERANCE else f"it changes the results of a narrow copy of the model by {error:.1%}"


class _Trial:
    """Each attempt returns its result and the model's own. The rows share a prefix."""

    def __init__(self, model: Any) -> None:
        self.model, self.has_sinks = model, False
        tokens = torch.randint(2, VOCABULARY, (PREFIX + sum(RESTS),), generator=torch.Generator().manual_seed(0))
        self.parts = tokens.split([PREFIX, *RESTS])
        self.rows = [torch.cat([self.parts[0], rest]) for rest in self.parts[1:]]
        self.expected = [self._logits(row) for row in self.rows]

    def head(self) -> tuple[Tensor, Tensor]:
        row, log_probs = self.rows[0], self.expected[0].log_softmax(-1)
        labels = row.roll(-1)  # A random model with a tied head is all but certain to repeat its input.
        targets = Targets(slice(None), labels, torch.ones(len(row)))
        score = score_with(pytorch_passes(row.device), targets, *logit_transform(self.model.config.to_dict()))
        with self._restoring():
            if not fuse_head(self.model):
                raise NotImplementedError("the model's head is not a linear layer without a bias")
            actual = torch.stack(self.model(input_ids=row[None], use_cache=False, score=score))
        return actual, torch.stack([log_probs.gather(1, labels[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(1)])

    def packing(self) -> tuple[Tensor, Tensor]:
        lengths = torch.tensor([0, *map(len, self.rows)])
        positions = torch.cat([torch.arange(len(row)) for row in self.rows])
        return self._packed(torch.cat(self.rows), positions, Packing.of(lengths.cumsum(0))), torch.cat(self.expected)

    def prefix(self) -> tuple[Tensor, Tensor]:
        packing = Packing.with_prefixes([PREFIX, *RESTS], [None, 0, 0], torch.device("cpu"))
        positions = torch.cat([torch.arange(PREFIX), *(PREFIX + torch.arange(rest) for rest in RESTS)])
        expected = torch.cat([self.expected[0], self.expected[1][PREFIX:]])
        return self._packed(torch.cat(self.parts), positions, packing), expected

    def layers(self, kind: str, offset_norm: bool, *beside: str) -> tuple[Tensor, Tensor]:
        with self._restoring():
            if not fuse_layers(self.model, [kind], offset_norm, WITHOUT_TRITON):
                raise NotImplementedError(f"the model has no {kind}")
        with self._restoring():
            fuse_layers(self.model, [kind, *beside], offset_norm, WITHOUT_TRITON)
            return self._logits(self.rows[0]), self.expected[0]

    def rotary(self) -> tuple[Tensor, Tensor]:
        calls = []

        def rotate(*inputs: Tensor) -> Tensor:
            calls.append(inputs)
            return WITHOUT_TRITON.rotary(*inputs)

        with fused_rotary(self.model, Operations(rotary=rotate)):
            logits = self._logits(self.rows[0])
        if not calls or not all(torch.equal(*cos.chunk(2, -1)) for _, cos, _ in calls):
            raise NotImplementedError("the model rotates in another way")
        return logits, self.expected[0]

    def _logits(self, tokens: Tensor, **inputs: Tensor) -> Tensor:
        return self.model(input_ids=tokens[None], use_cache=False, **inputs).logits[0]

    def _packed(self, tokens: Tensor, positions: Tensor, packing: Packing) -> Tensor:
        def attend(*inputs: Any) -> Tensor:
            self.has_sinks |= inputs[-1] is not None
            return padded_sdpa(*inputs)

        config, mixer = self.model.config, Mixer(attend, packing=packing)  # type: ignore[arg-type]
        with self._restoring():
            ATTENTION_CHOICE.set(packed_implementations(config), config)
            pack(self.model, mixer)
            return self._logits(tokens, position_ids=positions[None])

    @contextmanager
    def _restoring(self) -> Iterator[None]:
        """Undo what a part has done to the model."""
        try:
            yield
        finally:
            ATTENTION_CHOICE.set("eager", self.model.config)
            for module in self.model.modules():
                vars(module).pop("forward", None)
