"""The settings and the environment of each side. `A.` stands for `actor_rollout_ref.`."""

import os
import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from benchmarks.step.recorded import Replayed
from benchmarks.step.setting import Setting
from benchmarks.step.workloads import MINI_BATCHES, Workload

HERE = Path(__file__).resolve().parent
ROOT, STAND_INS = HERE.parents[1], HERE / "stand_ins"

ENGINE, WORKER_VARIABLES = "++A.rollout.engine_kwargs.vllm", "++ray_kwargs.ray_init.runtime_env.env_vars"
OUR_SIDES = ("amdllm", "tuned", "untuned")
# vLLM's `speculative_config`, by the option's name. benchmarks/generation.py compares them.
NGRAM_DRAFTS = {
    f"ngram{count}": {
        "method": "ngram_gpu", "num_speculative_tokens": count, "prompt_lookup_min": 1, "prompt_lookup_max": 8,
    }
    for count in (1, 2, 3, 5, 7)
}  # fmt: skip
# Which of these is fastest depends on the GPU: engine.py times them. A choice joins them with +, as in fsdp2+liger.
STOCK_OPTIONS = {
    "fsdp": "A.actor.strategy=fsdp",
    "fsdp2": "A.actor.strategy=fsdp2 A.actor.fsdp_config.reshard_after_forward=false "
    "A.ref.fsdp_config.reshard_after_forward=false",
    "triton": "A.model.use_fused_kernels=true A.model.fused_kernel_options.impl_backend=triton",
    "torch": "A.model.use_fused_kernels=true A.model.fused_kernel_options.impl_backend=torch",
    "liger": "A.model.use_liger=true",
    "loop": "A.model.external_lib=benchmarks.step.expert_loop",
    # The options below affect only whole steps, so engine.py cannot rank them. A ratio takes the fastest run.
    "poll": f"trainer.v1.sampler.custom_sampler.path={HERE / 'sampler.py'} "
    "trainer.v1.sampler.custom_sampler.name=ShortPoll",
    "older_trainer": "trainer.use_v1=false",
    "v1_runner": f"{WORKER_VARIABLES}.VLLM_USE_V2_MODEL_RUNNER='0'",
    "v2_runner": f"{WORKER_VARIABLES}.VLLM_USE_V2_MODEL_RUNNER='1'",
    "triton_attention": f"{ENGINE}.attention_backend=TRITON_ATTN",
    "flashinfer": f"{ENGINE}.attention_backend=FLASHINFER",
    **{
        name: f"{ENGINE}.speculative_config={{{','.join(f'{key}:{value}' for key, value in config.items())}}}"
        for name, config in NGRAM_DRAFTS.items()
    },
}
# vLLM's and amdllm's caches follow the first. Naming vLLM's own would tell amdllm that the user looks after it.
CACHE_VARIABLES = ("XDG_CACHE_HOME", "TRITON_HOME", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "HF_DATASETS_CACHE")
NOT_INHERITED = ("VERL_", "AMDLLM_", "VLLM_CACHE_ROOT", "VLLM_DISABLE_COMPILE_CACHE", "TRITON_CACHE_DIR", "RAY_ADDRESS")

# On a smaller GPU, vLLM with sleep mode off would leave micro-batches too small.
NO_SLEEP_FROM_GIB, NO_SLEEP_SHARE = 100, 0.2
# After the forcing, every processed log-probability would be 0. The raw ones are the policy's.
REPLAY = f"{ENGINE}.logits_processors=['benchmarks.step.replay:Replay'] ++A.rollout.logprobs_mode=raw_logprobs"
# No prompt fills a cache block. amdllm's plan turns prefix caching off by itself only for verl's own agent.
HYBRID = f"{ENGINE}.language_model_only=true A.rollout.enable_prefix_caching=false"
# Without expandable segments, vLLM with sleep mode off grew from 30 to 87 GiB, and the update ran out of memory.
NO_SLEEP = f"""
    ++A.rollout.enable_sleep_mode=false
    {WORKER_VARIABLES}.PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True
"""


class StockMemory(NamedTuple):
    """What stock verl holds without checkpointing, counted from its tensors."""

    state_gib: float  # Weights, gradients and moments, their bfloat16 copies, the reference, and the contexts.
    rollout_gib: float  # vLLM's weights, activations and graphs.
    bytes_a_token: float  # In the layers and the logits, with an eighth to spare.


def _memory(setting: Setting, workload: Workload) -> StockMemory:
    if workload.architecture == "qwen-1.5b":
        return StockMemory(38, 6, 4.2e6)
    if workload.architecture == "qwen3.5-2b":
        return StockMemory(45, 7, 4.2e6)
    billions = 0.622 * (1 + setting.expert_layers)  # The two embeddings together are as large as a layer.
    return StockMemory(20 * billions + 9, 2 * billions + 3, 1e6 + 0.25e6 * setting.expert_layers)


def published(setting: Setting, workload: Workload) -> list[str]:
    """AMD's settings for GRPO on Qwen, on one GPU."""
    update, scoring = min(80, workload.mini_batch_samples // 2), min(40, workload.mini_batch_samples // 2)
    own = f"""
        A.model.use_remove_padding=true A.model.enable_gradient_checkpointing=true
        A.actor.ppo_micro_batch_size_per_gpu={update} A.actor.fsdp_config.param_offload=false
        A.actor.fsdp_config.optimizer_offload=false A.rollout.gpu_memory_utilization=0.6
        A.rollout.log_prob_micro_batch_size_per_gpu={scoring} A.ref.log_prob_micro_batch_size_per_gpu={scoring}
        A.ref.fsdp_config.param_offload=true
    """
    return _overrides(_job(setting, workload), own, _stock_platform(setting))


def best(setting: Setting, workload: Workload, choice: str, further: Sequence[str] = ()) -> list[str]:
    """Every setting of stock verl that saves time and leaves the mathematics and the logged metrics alone."""
    graphs = ",".join(map(str, [1, 2, 4, 8, 16, *range(32, 641, 32)]))
    share = NO_SLEEP_SHARE if _is_sleep_mode_off(setting) else 0.4
    cache_bytes = int(max(share * (setting.machine.gpu_gib or 0) - _memory(setting, workload).rollout_gib, 1) * 2**30)
    generation = f"""
        A.rollout.max_num_seqs=1024 A.rollout.max_num_batched_tokens=16384 A.rollout.cudagraph_capture_sizes=[{graphs}]
        A.rollout.gpu_memory_utilization={share} A.rollout.free_cache_engine={not _is_sleep_mode_off(setting)}
        {ENGINE}.kv_cache_memory_bytes={cache_bytes}
        {ENGINE}.stream_interval={workload.response_limit}
    """
    generation += NO_SLEEP if _is_sleep_mode_off(setting) else ""
    # verl streams a forward-only reference from the host for each micro-batch. Any other needs an optimizer, unused.
    training = """
        ++A.actor.optim.override_optimizer_config={fused:true} A.ref.fsdp_config.model_dtype=bf16
        A.ref.fsdp_config.forward_only=false ++A.ref.optim._target_=verl.workers.config.FSDPOptimizerConfig
    """
    start = f"""
        data.dataloader_num_workers=0 reward.num_workers=4 transfer_queue.backend.SimpleStorage.num_data_storage_units=4
        {ENGINE}.distributed_executor_backend=uni
    """
    options = [STOCK_OPTIONS[name] for name in choice.split("+")]
    own = [*best_batching(setting, workload), generation, training, start, *options]
    return _overrides(_job(setting, workload), *own, _stock_platform(setting), *further)


def best_batching(setting: Setting, workload: Workload) -> list[str]:
    """No checkpointing, and micro-batches as large as then fit."""
    tokens = 1024
    if gib := setting.machine.gpu_gib:
        memory = _memory(setting, workload)
        free_gib = gib - memory.state_gib - (NO_SLEEP_SHARE * gib if _is_sleep_mode_off(setting) else 1)
        tokens = max(int(free_gib * 2**30 / memory.bytes_a_token) // 1024 * 1024, 3072)
    tokens = max(tokens, workload.prompt_limit + workload.response_limit)
    return _overrides(f"""
        A.model.enable_gradient_checkpointing=false A.actor.use_dynamic_bsz=true
        A.actor.ppo_max_token_len_per_gpu={tokens} A.rollout.log_prob_max_token_len_per_gpu={2 * tokens}
        A.ref.log_prob_max_token_len_per_gpu={2 * tokens}
    """)


def amdllm(setting: Setting, workload: Workload, further: Sequence[str] = ()) -> list[str]:
    """A shipped recipe with the job's model, data and sizes. The plan derives the rest."""
    recipe = "platform=cpu" if setting.on_cpu else "+recipe=grpo_qwen"
    return _overrides(recipe, _job(setting, workload), *further)


def likely_best(on_cpu: bool, workload: Workload | None = None) -> str:
    if on_cpu:  # In verl 0.9.0, the older trainer needs flash-attn.
        return "fsdp+poll"
    liger, drafts = ["liger"] * bool(find_spec("liger_kernel")), ["ngram3"] * isinstance(workload, Replayed)
    return "+".join(["fsdp", "older_trainer", *liger, *drafts])


def stock_choice(text: str) -> str:
    if unknown := set(text.split("+")) - STOCK_OPTIONS.keys():
        raise SystemExit(f"Stock has no option {', '.join(sorted(unknown))}, only {', '.join(STOCK_OPTIONS)}.")
    return text


def environment(setting: Setting, side: str, caches: Path) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)}
    env |= {name: str(caches / name.lower()) for name in CACHE_VARIABLES}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    if side in OUR_SIDES:
        return env
    if setting.on_cpu:
        modules = "amdllm.rl.cpu.platform,benchmarks.step.stock_on_cpu"
        threads = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))), "OMP_WAIT_POLICY": "PASSIVE"}
        return env | threads | {"VERL_PLATFORM": "cpu", "VERL_USE_EXTERNAL_MODULES": modules, "TQ_NUM_THREADS": "1"}
    # Inductor moves Triton's cache when it compiles, so a start that loads vLLM's graphs would look in another place.
    env |= {"TRITON_CACHE_DIR": str(caches / "triton"), "TRITON_CACHE_AUTOTUNING": "1"}
    env |= {"VERL_USE_EXTERNAL_MODULES": "benchmarks.step.stock_on_gpu"}
    return with_stand_ins(env) | ({"VLLM_DISABLE_COMPILE_CACHE": "0"} if side != "published" else {})


def with_stand_ins(env: dict[str, str]) -> dict[str, str]:
    """Add a stand-in for each of the compiled packages that a baseline needs and this machine lacks."""
    folders = [str(STAND_INS / name) for name in ("flash_attn", "causal_conv1d") if not find_spec(name)]
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, [env.get("PYTHONPATH"), *folders]))}


def _job(setting: Setting, workload: Workload) -> str:
    data = setting.data(workload)
    kl_loss = f"A.actor.use_kl_loss={workload.has_kl_loss} A.actor.kl_loss_coef=0.001 A.actor.kl_loss_type=low_var_kl"
    engine = ""
    if isinstance(workload, Replayed):
        engine = REPLAY
    elif workload.architecture == "qwen3.5-2b":
        engine = HYBRID
    return f"""
        algorithm.adv_estimator=grpo A.model.path={setting.model(workload.architecture)} data.train_files={data}
        data.val_files={data} data.shuffle=false data.train_batch_size={workload.prompts}
        data.max_prompt_length={workload.prompt_limit} data.max_response_length={workload.response_limit}
        A.actor.optim.lr=1e-6 A.actor.ppo_mini_batch_size={workload.prompts // MINI_BATCHES} {kl_loss}
        A.rollout.n={workload.samples} A.rollout.ignore_eos=true A.rollout.tensor_model_parallel_size=1
        A.rollout.agent.default_agent_loop=scripted A.rollout.agent.agent_loop_config_path={HERE / "agent.yaml"}
        reward.custom_reward_function.path={HERE / "reward.py"} trainer.n_gpus_per_node=1 trainer.nnodes=1
        trainer.total_training_steps={setting.steps} trainer.val_before_train=false trainer.test_freq=-1
        trainer.save_freq=-1 trainer.logger=[console,file] {"" if setting.on_cpu else engine}
    """


def _stock_platform(setting: Setting) -> str:
    if not setting.on_cpu:
        return "A.rollout.name=vllm"
    in_float32 = (
        f"++A.{role}.fsdp_config.mixed_precision.param_dtype=fp32 A.{role}.fsdp_config.model_dtype=fp32 "
        f"A.{role}.fsdp_config.use_torch_compile=false"
        for role in ("actor", "ref")
    )
    return f"""
        trainer.device=cpu A.rollout.name=transformers A.rollout.dtype=float32 A.actor.strategy=fsdp2
        ++A.model.override_config.attn_implementation=sdpa A.model.use_remove_padding=false {" ".join(in_float32)}
        ++ray_kwargs.ray_init.num_gpus=1 ray_kwargs.ray_init.num_cpus=8 A.rollout.agent.num_workers=1
        reward.num_workers=1 transfer_queue.backend.SimpleStorage.num_data_storage_units=1 data.dataloader_num_workers=0
    """


def _is_sleep_mode_off(setting: Setting) -> bool:
    return (setting.machine.gpu_gib or 0) >= NO_SLEEP_FROM_GIB


def _overrides(*texts: str) -> list[str]:
    """Of two values for one key, the later stands."""
    argv = (re.sub(r"^(\+*)A\.", r"\1actor_rollout_ref.", word) for text in texts for word in text.split())
    return list({word.partition("=")[0].lstrip("+"): word for word in argv}.values())
