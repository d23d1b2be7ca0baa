"""Settings that are each valid, but together crash late or train something else."""

from amdllm.planning.draft import ACTOR, MODEL, ROLLOUT, Draft
from amdllm.planning.site import Site
from amdllm.problems import error

ESTIMATOR, SAMPLES = "algorithm.adv_estimator", f"{ROLLOUT}.n"
GROUP_ESTIMATORS = (
    "grpo", "grpo_vectorized", "grpo_passk", "gdpo", "rloo", "rloo_vectorized", "opo", "gpg",
    "reinforce_plus_plus_baseline", "optimal_token_baseline", "tir_optimal_token_baseline",
)  # fmt: skip
MOST_LORA_RANK = 512  # vLLM's.


def check_algorithm(draft: Draft) -> None:
    if draft[ESTIMATOR] == "remax":
        message = "verl's V1 trainer makes no greedy baseline, so ReMax fails in the first step."
        draft.reject(message, ESTIMATOR, mend={ESTIMATOR: "rloo"})
    if draft[ESTIMATOR] == "gae" and not draft.has_critic:
        draft.reject("GAE needs a critic's values.", ESTIMATOR, "critic.enable", mend={"critic.enable": True})
    if draft[ESTIMATOR] in GROUP_ESTIMATORS and draft[SAMPLES] < 2:
        message = f"{draft[ESTIMATOR]} compares the answers to one prompt, and a single answer has no baseline."
        draft.reject(message, ESTIMATOR, SAMPLES, mend={SAMPLES: 8})
    if draft["algorithm.filter_groups.enable"] and not draft[key := "algorithm.filter_groups.metric"]:
        draft.reject("Group filtering needs a metric to filter by.", key, mend={key: "acc"})
    if draft[key := f"{ROLLOUT}.temperature"] == 0 and not _only_validates(draft):
        message = "At temperature 0 all answers to a prompt are the same, and the trainer divides by it."
        draft.reject(message, key, mend={key: 1.0})
    _advise_on_cut_sampling(draft)


def check_trainer(draft: Draft) -> None:
    if not draft[key := "trainer.use_v1"]:
        draft.reject("amdllm runs verl's V1 trainer only.", key, mend={key: True})
    if draft["trainer.val_only"] and not draft[key := "trainer.val_before_train"]:
        message = "verl stops after its first validation, so without one it would train."
        draft.reject(message, "trainer.val_only", key, mend={key: True})
    names_a_step = "global_step_" in str(draft["trainer.resume_from_path"])
    if draft[key := "trainer.resume_mode"] == "resume_path" and not names_a_step:
        message = "To resume from a path, trainer.resume_from_path must name a global_step_N folder."
        draft.reject(message, key, "trainer.resume_from_path", mend={key: "auto"})
    for role in (ACTOR, "critic") if draft.has_critic else (ACTOR,):
        if draft.job.stock[key := f"{role}.strategy"] == "fsdp" and draft[key] not in ("fsdp", "fsdp2"):
            message = f"This section holds FSDP's settings, so '{draft[key]}' cannot work. model_engine= picks another."
            draft.reject(message, key, mend={key: "fsdp2"})
        if draft[key := f"{role}.checkpoint.async_save"] and draft[f"{role}.strategy"] in ("fsdp", "fsdp2"):
            message = "With FSDP, an asynchronous save never marks its step, so a resume would start again from 0."
            draft.reject(message, key, mend={key: False})
    if draft["reward.reward_model.enable"]:
        _check_reward_model(draft)


def check_platform(draft: Draft, site: Site) -> None:
    if site.platform != "cpu":
        if draft[key := f"{ROLLOUT}.name"] == "transformers":
            draft.reject("The transformers rollout runs on CPUs only.", key, mend={key: "vllm"})
        if draft.lora_rank > MOST_LORA_RANK and draft[key] == "vllm" and not draft[f"{MODEL}.lora.merge"]:
            message = f"vLLM takes adapters up to rank {MOST_LORA_RANK}, so one of {draft.lora_rank} must be merged."
            draft.reject(message, f"{MODEL}.lora_rank", mend={f"{MODEL}.lora.merge": True})
        return
    required = {f"{ACTOR}.strategy": "fsdp2", f"{ROLLOUT}.tensor_model_parallel_size": 1, "trainer.device": "cpu"}
    required |= {"critic.strategy": "fsdp2"} if draft.has_critic else {}
    required |= {f"{MODEL}.lora.merge": True} if draft.lora_rank else {}
    for key, value in required.items():
        if draft[key] != value:
            draft.reject(f"On a CPU this must be {value}, not {draft[key]}.", key, mend={key: value})
    if draft[key := "trainer.v1.trainer_mode"] == "separate_async":
        draft.reject("A separate rollout pool needs GPUs.", key, mend={key: "colocate_async"})


def check_separate_rollout(draft: Draft) -> None:
    if draft[mode := "trainer.v1.trainer_mode"] != "separate_async":
        return
    if draft[key := f"{ROLLOUT}.nnodes"] < 1:
        message = f"A separate rollout needs GPUs of its own, from {key} and {ROLLOUT}.n_gpus_per_node."
        draft.reject(message, mode, key, mend={mode: "colocate_async"})
        return
    if draft[key := f"{ROLLOUT}.checkpoint_engine.backend"] == "naive":
        draft.reject("The naive engine sends weights only within a GPU.", mode, key, mend={key: "nccl"})
    if draft["reward.reward_model.enable"] and not draft[key := "reward.reward_model.enable_resource_pool"]:
        message = "A separate rollout never pauses, so a reward model cannot share its GPUs."
        draft.reject(message, mode, key, mend={mode: "colocate_async"})


def _only_validates(draft: Draft) -> bool:
    return bool(draft["trainer.val_only"]) and not draft[f"{ROLLOUT}.val_kwargs.do_sample"]


def _advise_on_cut_sampling(draft: Draft) -> None:
    top_p, top_k = f"{ROLLOUT}.top_p", f"{ROLLOUT}.top_k"
    cuts = [top_p] * (draft[top_p] < 1) + [top_k] * (draft[top_k] > 0)
    correction = "algorithm.rollout_correction"
    if cuts and not draft[f"{correction}.rollout_is"] and not draft[f"{correction}.bypass_mode"]:
        message = "The rollout samples from a cut distribution, and the trainer takes it for the whole one."
        draft.advise(message, *cuts, mend={f"{correction}.rollout_is": "token"})


def _check_reward_model(draft: Draft) -> None:
    section = "reward.reward_model"
    if not draft[key := f"{section}.model_path"]:
        draft.problems.append(error("The reward model is on, and none is named.", key, fix=f"{key}=ID_OR_DIR"))
    draft.derive(f"{section}.rollout.name", "vllm", "verl has no default engine for a reward model.")
    if draft[f"{section}.enable_resource_pool"] and draft[key := f"{section}.nnodes"] < 1:
        draft.reject("The reward model's own pool has no nodes.", key, mend={f"{section}.enable_resource_pool": False})
