"""The process of one arm of engine.py: python -m benchmarks.step.engine_steps JOB.json"""

import importlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import pyarrow.parquet
import torch
from omegaconf import DictConfig, OmegaConf
from tensordict import TensorDict
from torch.profiler import ProfilerActivity
from verl.trainer.ppo.utils import need_reference_policy
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_device_name, get_torch_device, set_expandable_segments
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.utils.padding import response_from_nested

from benchmarks.step.batches import make_batch
from benchmarks.step.verl_config import composed

ON_CPU = get_device_name() == "cpu"
PROFILE_ROWS = 50


class Trainer:
    """The calls that verl's trainer makes to its workers in a step."""

    def __init__(self, config: DictConfig) -> None:
        self.config = config.actor_rollout_ref
        self.reference = self._worker("ref") if need_reference_policy(config) else None
        self.policy = self._worker("actor")

    def step(self, batch: TensorDict) -> dict:
        self.phases_s: dict[str, float] = {}
        actor, mask = self.config.actor, batch["response_mask"]
        output = self._timed("old", self.policy.compute_log_prob, batch, calculate_entropy=True, compute_loss=False)
        batch["old_log_probs"] = response_from_nested(output["log_probs"], mask)
        if self.reference:
            score = self.reference.compute_ref_log_prob
            output = self._timed("ref", score, batch, calculate_entropy=False, compute_loss=False)
            batch["ref_log_prob"] = response_from_nested(output["log_probs"], mask)
        samples = actor.ppo_mini_batch_size * self.config.rollout.n
        output = self._timed(
            "update",
            self.policy.update_actor,
            batch,
            calculate_entropy=actor.calculate_entropy or actor.entropy_coeff != 0,
            global_batch_size=samples,
            mini_batch_size=samples,
            epochs=actor.ppo_epochs,
            seed=actor.data_loader_seed,
            dataloader_kwargs={"shuffle": actor.shuffle},
        )
        metrics, tokens = tu.get(output, "metrics"), len(batch["input_ids"].values())
        figures = {"update_mfu": fmean(metrics["mfu"]), "grad_norm": metrics["grad_norm"][0]}
        return {"tokens": tokens, "phases_s": self.phases_s} | figures

    def _worker(self, role: str) -> ActorRolloutRefWorker:
        worker = ActorRolloutRefWorker(self.config, role)
        worker.init_model()
        return worker

    def _timed(self, phase: str, call: Callable, batch: TensorDict, **flags) -> TensorDict:
        request = batch.copy()
        tu.assign_non_tensor(request, temperature=self.config.rollout.temperature, **flags)
        began = time.perf_counter()
        with torch.profiler.record_function(f"phase: {phase}"):
            output = call(request)
            get_torch_device().synchronize()
        self.phases_s[phase] = time.perf_counter() - began
        return output


def register_engines(is_ours: bool) -> None:
    if is_ours:
        importlib.import_module("amdllm.rl.cpu.engine" if ON_CPU else "amdllm.rl.fast.engine")
    elif ON_CPU:
        importlib.import_module("benchmarks.step.stock_on_cpu").register_engine()


def write_profile(trainer: Trainer, batch: TensorDict, file: Path) -> None:
    """On a GPU, profile only the kernels. Adding up the host's events too would take minutes."""
    activity, order = (ProfilerActivity.CPU, "cpu") if ON_CPU else (ProfilerActivity.CUDA, "device")
    with torch.profiler.profile(activities=[activity]) as profile:
        trainer.step(batch)
    file.write_text(profile.key_averages().table(f"self_{order}_time_total", PROFILE_ROWS, max_name_column_width=90))


def run(job: dict) -> None:
    register_engines(is_ours="config" in job)
    config = OmegaConf.create(job["config"]) if "config" in job else composed(job["argv"])
    OmegaConf.resolve(config)
    trainer = Trainer(config)
    set_expandable_segments(True)  # As verl does after each weight sync.
    size, worker = job["prompts"], trainer.policy.actor
    # The last rows, since a replayed workload truncates the responses of its warm-up step.
    rows = pyarrow.parquet.read_table(job["data"]).to_pylist()[-size * job["steps"] :]

    def batch(step: int) -> TensorDict:
        return make_batch(rows[step * size : (step + 1) * size], worker.model_config.tokenizer)

    steps = [trainer.step(batch(step)) for step in range(job["steps"])]
    chosen = [f"{part}: {path}" for part, path in getattr(worker.engine, "path", {}).items()]
    path = "; ".join([*chosen, *getattr(worker.engine, "notices", [])]) or type(worker.engine).__name__
    peak_gib = get_torch_device().max_memory_allocated() / 2**30
    Path(job["result"]).write_text(json.dumps({"steps": steps, "peak_gib": peak_gib, "path": path}))
    if job["profile"]:
        write_profile(trainer, batch(0), Path(job["profile"]))


if __name__ == "__main__":
    os.environ.update(WORLD_SIZE="1", RANK="0", LOCAL_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    with tempfile.TemporaryDirectory() as scratch:
        backend = "gloo" if ON_CPU else "cpu:gloo,cuda:nccl"
        torch.distributed.init_process_group(backend, init_method=f"file://{scratch}/store", rank=0, world_size=1)
        run(json.loads(Path(sys.argv[1]).read_text()))
        torch.distributed.destroy_process_group()
