"""transformers' Trainer with each of the two losses."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy, logsigmoid
from transformers import EvalPrediction, Trainer

from amdllm.fitting.accuracy import judge_pairs
from amdllm.fitting.orders import Orders
from amdllm.fitting.rows import IGNORED
from amdllm.runs.fitting_checkpoints import TrainerCheckpoint

Batch = dict[str, torch.Tensor]


class _Trainer(Trainer):
    """Validation gathers a few figures of each row, so that its result does not depend on how rows are batched."""

    def __init__(self, orders: Orders, **parts: Any) -> None:
        super().__init__(**parts, compute_metrics=self.summarise)
        self.orders = orders
        self.model.config.use_cache = True  # The trainer turns it off, and every saved model would keep that.

    def measure(self, model: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        raise NotImplementedError

    def summarise(self, measured: EvalPrediction) -> dict[str, float]:
        raise NotImplementedError

    def prediction_step(self, model: Any, inputs: Batch, *_: Any, **__: Any) -> tuple:
        with torch.no_grad():
            return None, *self.measure(model, {name: tensor.to(self.args.device) for name, tensor in inputs.items()})

    def save_model(self, output_dir: str, *args: Any, **options: Any) -> None:
        """The first thing that the trainer writes of a checkpoint."""
        if self.args.should_save:
            TrainerCheckpoint(self.state.global_step, Path(output_dir)).begin()
        dist.barrier()
        super().save_model(output_dir, *args, **options)


class SupervisedTrainer(_Trainer):
    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **options: Any) -> Any:
        return super().compute_loss(model, inputs | {"use_cache": False}, *args, **options)

    def measure(self, model: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        labels = batch.pop("labels")[:, 1:]
        logits = model(**batch, use_cache=False).logits[:, :-1]
        losses = [
            cross_entropy(row.float(), wanted, reduction="sum") for row, wanted in zip(logits, labels, strict=True)
        ]
        return torch.stack(losses), (labels != IGNORED).sum(1)

    def summarise(self, measured: EvalPrediction) -> dict[str, float]:
        return {"loss": measured.predictions.sum(dtype=float) / measured.label_ids.sum()}


class PreferenceTrainer(_Trainer):
    def __init__(self, orders: Orders, **parts: Any) -> None:
        super().__init__(orders, **parts)
        self._tally = torch.zeros(2, device=self.args.device)  # Of this step: the pairs put in order, and all.

    def compute_loss(self, model: Any, inputs: Batch, *_: Any, **__: Any) -> torch.Tensor:
        """Bradley-Terry's loss leaves the level of the scores free, so a small term holds it at 0."""
        chosen, rejected = self.measure(model, inputs)[0].T
        self._tally[0] += ((chosen - rejected).detach().sign() + 1).sum() / 2
        self._tally[1] += len(chosen)
        return (self.orders.config.fit.centering * (chosen + rejected) ** 2 - logsigmoid(chosen - rejected)).mean()

    def measure(self, model: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        scores = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False).logits
        return scores.float().view(2, -1).T.contiguous(), batch["prompts"]

    def summarise(self, measured: EvalPrediction) -> dict[str, Any]:
        return judge_pairs(measured.predictions, measured.label_ids) | {"length_baseline": self.orders.length_baseline}

    def log(self, logs: dict[str, float], *args: Any, **options: Any) -> None:
        if "loss" in logs:
            dist.all_reduce(self._tally)
            logs["accuracy"] = (self._tally[0] / self._tally[1]).item()
            self._tally.zero_()
        super().log(logs, *args, **options)
