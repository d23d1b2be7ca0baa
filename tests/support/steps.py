"""A step of verl's trainer after generation, through its real workers, with a dict in place of its queue and of Ray.

Every rank runs the trainer's side as well, and they agree on it. As a script, it is one rank of two:

    python -m tests.support.steps FOLDER RANK STRATEGY CASE...
"""

import math
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.core_algos import get_kl_controller
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.utils import tensordict_utils as tu
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import HFModelConfig, TrainingWorkerConfig
from verl.workers.engine_workers import TrainingWorker
from verl.workers.utils.losses import ppo_loss

from amdllm.rl.fast.mini_batches import with_mini_batch_grouping
from tests.support.commands import REPOSITORY
from tests.support.models import VOCABULARY
from tests.support.plans import composed, spelt_out

GROUPS, RESPONSES = 8, 3
LOSSES = ("actor/pg_loss", "actor/loss", "actor/grad_norm", "actor/kl_loss", "actor/entropy_loss")
# In bfloat16, rounding could put a token on either side of the clipping.
REPLAY = "+actor.fsdp_config.router_replay.mode=R3"
UNCLIPPED = "actor.clip_ratio_low=1 actor.clip_ratio_high=1000 actor.clip_ratio_c=1000"
JOB = f"""
    algorithm.adv_estimator=grpo rollout.n={RESPONSES} rollout.temperature=0.8 rollout.calculate_log_probs=true
    actor.ppo_mini_batch_size=4 actor.use_dynamic_bsz=true actor.ppo_max_token_len_per_gpu=90
    actor.optim.optimizer=SGD actor.optim.lr=0.5 actor.optim.total_training_steps=1
    actor.fsdp_config.use_torch_compile=false
"""


class Queue:
    def __init__(self, samples):
        self.rows = {key: dict(sample) for key, sample in samples.items()}

    def meta(self, keys):
        lengths = [(len(self.rows[key]["prompts"]), len(self.rows[key]["responses"])) for key in keys]
        tags = [
            {"prompt_len": prompt, "response_len": response, "seq_len": prompt + response}
            for prompt, response in lengths
        ]
        return KVBatchMeta(keys=list(keys), tags=tags, partition_id="train")

    def kv_batch_get(self, keys, partition_id="train", select_fields=None):
        rows = [self.rows[key] for key in keys]
        names = [name for name in select_fields or rows[0] if all(name in row for row in rows)]
        columns = {name: [row[name] for row in rows] for name in names}
        nest = partial(torch.nested.as_nested_tensor, layout=torch.jagged)
        return tu.get_tensordict({name: values if name == "uid" else nest(values) for name, values in columns.items()})

    def kv_batch_put(self, keys, partition_id, fields):
        for name, column in fields.items():
            for key, value in zip(keys, column.unbind(), strict=True):
                self.rows[key][name] = value.clone()
        return self.meta(keys)


class Ranks:
    """`gradients` has those of each optimizer step, and `tokens` counts what the model was given."""

    def __init__(self, folder, config, queue):
        actor = omega_conf_to_dataclass(config.actor_rollout_ref.actor)
        engine, self.queue, self.world_size = actor.engine, queue, dist.get_world_size()
        engine.use_dynamic_bsz = actor.use_dynamic_bsz
        engine.max_token_len_per_gpu = engine.infer_max_token_len_per_gpu = actor.ppo_max_token_len_per_gpu
        engine.micro_batch_size_per_gpu = engine.infer_micro_batch_size_per_gpu = actor.ppo_micro_batch_size_per_gpu
        parts = {"engine_config": engine, "optimizer_config": actor.optim, "checkpoint_config": actor.checkpoint}
        adapter = {name: config.actor_rollout_ref.model[name] for name in ("lora_rank", "lora_alpha")}
        parts |= {"model_type": "language_model", "model_config": HFModelConfig(path=str(folder), **adapter)}
        place = {"RANK": str(dist.get_rank()), "WORLD_SIZE": str(self.world_size), "MASTER_ADDR": "", "MASTER_PORT": ""}
        with mock.patch.dict(os.environ, place), mock.patch("verl.workers.engine_workers.set_numa_affinity"):
            self.worker = TrainingWorker(TrainingWorkerConfig(**parts))
        self.worker.reset()
        self.worker.set_loss_fn(partial(ppo_loss, config=actor))
        self._dispatch_info = {"actor": list(range(self.world_size))}
        self.gradients, self.tokens = [], 0
        self.worker.engine.optimizer.register_step_pre_hook(self._note_gradients)
        self.worker.engine.module.register_forward_pre_hook(self._count_tokens, with_kwargs=True)

    def compute_log_prob(self, batch):
        keys, data = self._own_share(batch)
        output = self.worker.infer_batch(data)
        shares = [None] * self.world_size
        dist.all_gather_object(shares, (keys, {name: output[name].unbind() for name in ("log_probs", "entropy")}))
        for keys, columns in shares:
            for index, key in enumerate(keys):
                self.queue.rows[key] |= {name: column[index] for name, column in columns.items()}
        return batch

    def update_actor(self, batch):
        return self.worker.train_mini_batch(self._own_share(batch)[1])

    def _own_share(self, batch):
        keys = batch.chunk(self.world_size)[dist.get_rank()].keys
        data = self.queue.kv_batch_get(keys)
        tu.assign_non_tensor(data, **batch.extra_info)
        return keys, data

    def _note_gradients(self, optimizer, *_):
        gradients = [parameter.grad for parameter in optimizer.param_groups[0]["params"] if parameter.requires_grad]
        self.gradients.append([getattr(each, "full_tensor", each.clone)().cpu() for each in gradients])

    def _count_tokens(self, _, args, inputs):
        self.tokens += inputs["input_ids"].numel()


def samples(idle_groups):
    """Samples in the order of their lengths, as they would end. One prompt and one response are single tokens."""
    random, made = torch.Generator().manual_seed(0), {}
    for group in range(GROUPS):
        prompt = torch.randint(2, VOCABULARY, (1 + 5 * group,), generator=random)
        for number in range(RESPONSES):
            response = torch.randint(2, VOCABULARY, (1 + (7 * group + 11 * number) % 19,), generator=random)
            mask, scores = torch.ones_like(response), torch.zeros(len(response))
            mask[2:4] = number % 2  # As a tool's output is.
            scores[-1] = 1 if group in idle_groups else number
            made[f"prompt{group}_{number}_0"] = {
                "uid": f"prompt{group}", "prompts": prompt, "responses": response,
                "input_ids": torch.cat([prompt, response]), "position_ids": torch.arange(len(prompt) + len(response)),
                "response_mask": mask, "loss_mask": mask, "rm_scores": scores,
                "rollout_log_probs": -6 + torch.rand(len(response), generator=random),
                "ref_log_prob": -6 + torch.rand(len(response), generator=random),
            }  # fmt: skip
    return dict(sorted(made.items(), key=lambda item: len(item[1]["responses"])))


def with_routes(made):
    """Add a routing for a model of 2 layers and 4 experts. Some siblings differ late in the prompt, or all through."""
    for key, sample in made.items():
        (group, number), prompt = map(int, key.removeprefix("prompt").split("_")[:2]), len(sample["prompts"])
        shape = len(sample["input_ids"]), 2, 4
        routes, own = (
            torch.rand(shape, generator=torch.Generator().manual_seed(seed)).topk(2).indices
            for seed in (group, 100 + RESPONSES * group + number)
        )
        shared = (prompt, prompt * 3 // 4, prompt * (group % 2))[number]
        sample["routed_experts"] = torch.cat([routes[:shared], own[shared:-1], own[-1:] * 0])
    return made


def run_step(folder, argv, idle_groups, order=None):
    """One step on the tuned path or, given the `order` that such a step chose, on verl's."""
    config, queue, metrics = composed(*spelt_out(f"{JOB} {argv}")).config, Queue(samples(idle_groups)), {}
    if "router_replay" in argv:
        with_routes(queue.rows)
    trainer = object.__new__(PPOTrainerSync if order else with_mini_batch_grouping(PPOTrainerSync))
    vars(trainer).update(config=config, global_steps=1, use_critic=False, tokenizer=SimpleNamespace(eos_token_id=1))
    trainer.kl_ctrl_in_reward = get_kl_controller(config.algorithm.kl_ctrl)
    with (
        mock.patch.dict(os.environ, {"AMDLLM_TUNED_PATH": ""} if order else {}),
        mock.patch.multiple("transfer_queue", kv_batch_get=queue.kv_batch_get, kv_batch_put=queue.kv_batch_put),
    ):
        ranks = trainer.actor_rollout_wg = Ranks(folder, config, queue)
        batch = queue.meta(order) if order else trainer._balance_batch(queue.meta(queue.rows), metrics=metrics)
        order = list(batch.keys)
        for phase in (trainer._compute_old_log_prob, trainer._compute_advantage, trainer._update_actor):
            batch = phase(batch, metrics=metrics)
    return SimpleNamespace(order=order, metrics=metrics, gradients=ranks.gradients, tokens=ranks.tokens)


def both_ways(folder, argv="", idle_groups=(1, 2, 4, 7), strategy="fsdp2", dtype="fp32"):
    argv += f" actor.strategy={strategy} actor.fsdp_config.strategy={strategy}"
    argv += f" +actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype={dtype}"
    tuned = run_step(folder, argv, idle_groups)
    return tuned, run_step(folder, argv, idle_groups, tuned.order)


def assert_same_training(tuned, stock, tolerance=1e-4):
    assert len(tuned.gradients) == len(stock.gradients) > 0
    for ours, theirs in zip(tuned.gradients, stock.gradients, strict=True):
        whole = torch.cat([gradient.flatten() for gradient in theirs]).norm()
        for actual, expected in zip(ours, theirs, strict=True):
            assert (actual - expected).norm() <= tolerance * (expected.norm() + whole / 100)
    assert tuned.metrics.keys() >= stock.metrics.keys()
    assert all(map(math.isfinite, tuned.metrics.values())), tuned.metrics
    for name in stock.metrics.keys() & LOSSES:
        assert tuned.metrics[name] == pytest.approx(stock.metrics[name], rel=tolerance, abs=tolerance / 10), name


def on_two_ranks(folder, strategy, cases, envs):
    """Each rank's (tuned, stock) for each case, which is the digits of the groups that have no advantage."""
    command = [sys.executable, "-m", __name__, str(folder)]
    ranks = [
        subprocess.Popen([*command, str(rank), strategy, *cases], cwd=REPOSITORY, env=env | {"OMP_NUM_THREADS": "1"})
        for rank, env in enumerate(envs)
    ]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [pair for rank in (0, 1) for pair in torch.load(folder / f"rank{rank}.pt", weights_only=False)]


def _allow_fsdp1_on_cpus():
    """Only its broadcast of the first rank's weights needs a GPU, and here every rank loads them."""
    from verl.workers.engine import EngineRegistry
    from verl.workers.engine.fsdp import transformer_impl

    from amdllm.rl.cpu.engine import CpuPolicyEngine

    class OnCpu(transformer_impl.FSDP):
        def __init__(self, module, **options):
            super().__init__(module, **options | {"sync_module_states": False, "param_init_fn": None})

    EngineRegistry.register(model_type="language_model", backend="fsdp", device="cpu")(CpuPolicyEngine)
    transformer_impl.FSDP = OnCpu
    transformer_impl.get_init_weight_context_manager = lambda **_: partial(torch.device, "cpu")


def _be_a_rank(folder, rank, strategy, *cases):
    options = {"strategy": strategy, "argv": os.environ.get("STEP_OVERRIDES", "")}
    if on_cpu := os.environ.get("VERL_PLATFORM") == "cpu":
        _allow_fsdp1_on_cpus()
    else:
        import amdllm.rl.fast.engine  # noqa: F401

        torch.cuda.set_device(int(rank) % torch.cuda.device_count())
        options |= {"argv": f"{options['argv']} {UNCLIPPED}", "dtype": "bf16"}
    backend = "gloo" if on_cpu else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, init_method=f"file://{folder}/{strategy}-store", rank=int(rank), world_size=2)
    results = [both_ways(folder, idle_groups=[*map(int, case)], **options) for case in cases]
    torch.save(results, Path(folder, f"rank{rank}.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    _be_a_rank(*sys.argv[1:])
