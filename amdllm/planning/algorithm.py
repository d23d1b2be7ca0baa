"""Settings that are each valid, but together crash late or train something else."""

from amdllm.planning.draft import ACTOR, JUDGE, ROLLOUT, Draft
from amdllm.planning.site import Site


def check_sampling(draft: Draft) -> None:
    if draft[key := f"{ROLLOUT}.temperature"] == 0 and not _only_validates(draft):
        message = "At temperature 0 all answers to a prompt are the same, and the trainer divides by it."
        draft.reject(message, key, mend={key: 1.0})
    samples, temperature = f"{ROLLOUT}.val_kwargs.do_sample", f"{ROLLOUT}.val_kwargs.temperature"
    if draft[samples] and draft[temperature] == 0 and not draft.is_given(temperature):
        message = "Validation samples only by its temperature, which is 0, so it would still be greedy."
        draft.advise(message, samples, mend={temperature: 1.0})
    sequences, tokens = f"{ROLLOUT}.max_num_seqs", f"{ROLLOUT}.max_num_batched_tokens"
    if draft[f"{ROLLOUT}.name"] == "vllm" and draft[tokens] and draft[tokens] < draft[sequences]:
        message = f"vLLM needs a token for each of its {draft[sequences]} sequences, and gets {draft[tokens]} a step."
        draft.reject(message, tokens, sequences, mend={tokens: draft[sequences]})
    if draft["algorithm.filter_groups.enable"]:
        _check_group_filter(draft)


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
    if draft["distillation.enabled"] and draft[key := "distillation.nnodes"] < 1:
        draft.reject("The teacher needs GPUs of its own, and has no nodes.", key, mend={key: 1})


def check_platform(draft: Draft, site: Site) -> None:
    if site.platform != "cpu":
        if draft[key := f"{ROLLOUT}.name"] == "transformers":
            draft.reject("The transformers rollout runs on CPUs only.", key, mend={key: "vllm"})
        return
    required = {f"{ACTOR}.strategy": "fsdp2", f"{ROLLOUT}.tensor_model_parallel_size": 1, "trainer.device": "cpu"}
    required |= {"critic.strategy": "fsdp2"} if draft.has_critic else {}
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
    if draft[f"{JUDGE}.enable"] and not draft[key := f"{JUDGE}.enable_resource_pool"]:
        message = "A separate rollout never pauses, so a reward model cannot share its GPUs."
        draft.reject(message, mode, key, mend={mode: "colocate_async"})


def _only_validates(draft: Draft) -> bool:
    return bool(draft["trainer.val_only"]) and not draft[f"{ROLLOUT}.val_kwargs.do_sample"]


def _check_group_filter(draft: Draft) -> None:
    switch = "algorithm.filter_groups.enable"
    if draft[f"{JUDGE}.enable"] and not draft[pool := f"{JUDGE}.enable_resource_pool"]:
        message = "Groups are filtered as they come, and a reward model that shares the GPUs scores only later."
        draft.reject(message, switch, pool, mend={switch: False})
    elif not draft[key := "algorithm.filter_groups.metric"]:
        draft.reject("Group filtering needs a metric to filter by.", key, mend={key: "acc"})
