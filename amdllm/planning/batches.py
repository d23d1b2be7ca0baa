"""Batch, mini-batch and micro-batch sizes: each must divide the one above it, on every rank."""

import math

from amdllm.planning.draft import ACTOR, REFERENCE, ROLLOUT, Draft
from amdllm.planning.parallel import data_ranks, roles

BATCH, SAMPLES = "data.train_batch_size", f"{ROLLOUT}.n"
MINI_BATCH, CRITIC_MINI_BATCH = f"{ACTOR}.ppo_mini_batch_size", "critic.ppo_mini_batch_size"
DYNAMIC = f"{ACTOR}.use_dynamic_bsz"
MICRO_BATCH = {
    ACTOR: f"{ACTOR}.ppo_micro_batch_size_per_gpu",
    ROLLOUT: f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu",
    REFERENCE: f"{REFERENCE}.log_prob_micro_batch_size_per_gpu",
}


def divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})


def share_of(draft: Draft, role: str) -> int:
    """The samples of a mini-batch that one rank gets."""
    mini_batch = draft[CRITIC_MINI_BATCH if role == "critic" else MINI_BATCH]
    return max(mini_batch * draft[SAMPLES] // data_ranks(draft, ACTOR if role == ROLLOUT else role), 1)


def is_dynamic(draft: Draft, role: str) -> bool:
    """verl never passes the critic's own choice on to its engine."""
    return role == "critic" or bool(draft[f"{REFERENCE}.log_prob_use_dynamic_bsz" if role == REFERENCE else DYNAMIC])


def passes(draft: Draft) -> list[str]:
    """The sections that say how a pass is batched. ROLLOUT's is the policy's pass for the old log-probabilities."""
    return [ROLLOUT, *roles(draft)]


def check_batch_fills(draft: Draft, rows: int | None) -> None:
    """Needs no layout, and the layout follows from the mini-batch."""
    batch, mini_batch = draft[BATCH], draft[MINI_BATCH]
    if rows is not None and 0 < rows < batch:
        smaller = min(mini_batch, 2 ** int(math.log2(rows)) if mini_batch > rows else mini_batch)
        mend = {BATCH: rows // smaller * smaller} | ({MINI_BATCH: smaller} if smaller != mini_batch else {})
        draft.reject(
            f"The {rows:,} training rows do not fill one batch of {batch}.", BATCH, "data.train_files", mend=mend
        )
    if draft[BATCH] % draft[MINI_BATCH]:
        _reject_filler(draft, MINI_BATCH, step=1)


def check_batches(draft: Draft, rows: int | None) -> None:
    _check_mini_batch(draft, ACTOR, MINI_BATCH, rows)
    if draft.has_critic:
        _check_mini_batch(draft, "critic", CRITIC_MINI_BATCH, rows)
        _settle_critic_batching(draft)
    _check_generation_batch(draft)
    _derive_batching(draft)
    if bool(draft[key := f"{ROLLOUT}.log_prob_use_dynamic_bsz"]) != bool(draft[DYNAMIC]):
        message = "The update and the log-probability pass share an engine, which batches in one way."
        draft.reject(message, DYNAMIC, key, mend={key: bool(draft[DYNAMIC])})
    for role in MICRO_BATCH:
        if not is_dynamic(draft, role) and (role != REFERENCE or draft.has_reference):
            _check_micro_batch(draft, role)


def check_steps(draft: Draft, rows: int | None) -> None:
    steps, per_epoch = draft["trainer.total_training_steps"], (rows or 0) // draft[BATCH]
    if steps and steps > draft[key := "trainer.total_epochs"]:
        draft.derive(key, steps, "verl stops at the last epoch, even with steps to go.")
    if steps and per_epoch and steps > (reached := draft[key] * per_epoch):
        message = f"Training ends with epoch {draft[key]}, at step {reached} of the {steps} asked for."
        draft.reject(message, "trainer.total_training_steps", key, mend={key: math.ceil(steps / per_epoch)})


def _nearest(target: int, options: list[int]) -> int:
    return min(options, key=lambda option: abs(math.log(option / target)))


def _reject_filler(draft: Draft, key: str, step: int) -> None:
    batch = draft[BATCH]
    message = f"Mini-batches of {draft[key]} do not divide a batch of {batch}, so verl would fill it with padding."
    draft.reject(message, BATCH, key, mend={key: _nearest(draft[key], [n for n in divisors(batch) if n % step == 0])})


def _check_mini_batch(draft: Draft, role: str, key: str, rows: int | None) -> None:
    sharing = [other for other in roles(draft) if role != "critic" or other == role]
    ranks, samples = math.lcm(*(data_ranks(draft, other) for other in sharing)), draft[SAMPLES]
    step = ranks // math.gcd(ranks, samples)  # The fewest prompts that split evenly.
    if draft[key] % step == 0:
        if draft[BATCH] % draft[key]:
            _reject_filler(draft, key, step)
        return
    batch = max(draft[BATCH] // step, 1) * step
    if rows is not None and batch > rows:
        mend = {SAMPLES: math.ceil(samples / ranks) * ranks}
    else:
        mend = {BATCH: batch} if batch != draft[BATCH] else {}
        mend[key] = _nearest(draft[key], [size for size in divisors(batch) if size % step == 0])
    message = f"The {draft[key]} x {samples} samples of a mini-batch do not split evenly over {ranks} GPUs."
    draft.reject(message, key, SAMPLES, mend=mend)


def _check_generation_batch(draft: Draft) -> None:
    if draft[key := "data.gen_batch_size"] and draft[BATCH] % draft[key]:
        message = f"Prompts are fetched {draft[key]} at a time, which does not divide a batch of {draft[BATCH]}."
        draft.reject(message, key, BATCH, mend={key: None})
    if draft["trainer.v1.trainer_mode"] == "separate_async":
        key, updates = "trainer.v1.separate_async.parameter_sync_step", draft[BATCH] // draft[MINI_BATCH]
        draft.derive(key, updates, "The weights are sent once for each batch.")
        if draft[key] != updates:
            message = f"The weights are sent once for each batch, which is {updates} mini-batches, not {draft[key]}."
            draft.reject(message, key, BATCH, MINI_BATCH, mend={key: updates})


def _settle_critic_batching(draft: Draft) -> None:
    sizes = [f"critic.ppo_micro_batch_size{suffix}" for suffix in ("", "_per_gpu")]
    draft.derive(key := "critic.use_dynamic_bsz", True, "verl's critic always batches by tokens.")
    given = [size for size in sizes if draft.is_given(size) and draft[size] is not None]
    message = "verl's critic always batches by tokens, up to critic.ppo_infer_max_token_len_per_gpu."
    if not draft[key] and given != sizes[1:]:  # verl's validation still asks for just this one.
        draft.reject(message, key, mend={key: True})
    elif given:
        draft.advise(f"This size has no effect. {message}", *given, mend={key: True} | dict.fromkeys(given))


def _derive_batching(draft: Draft) -> None:
    sizes = [size for key in MICRO_BATCH.values() for size in (key, key.removesuffix("_per_gpu"))]
    if not any(draft[size] for size in sizes):
        draft.derive(DYNAMIC, True, "No micro-batch size is given, so batches are filled to a number of tokens.")


def _check_micro_batch(draft: Draft, role: str) -> None:
    key, share = MICRO_BATCH[role], share_of(draft, role)
    ranks = data_ranks(draft, ACTOR if role == ROLLOUT else role)

    def fitting(most: int) -> int:
        return max(size for size in divisors(share) if size <= max(most, 1))

    if overall := draft[old := key.removesuffix("_per_gpu")]:
        mend = {old: None, key: fitting(draft[key] or overall // ranks)}
        draft.reject("verl's workers read only the size for each GPU, and would fail without it.", old, mend=mend)
    elif draft[key] is None:
        size = fitting(draft[MICRO_BATCH[ACTOR]] or 1)
        if role == ACTOR or draft.is_given(key):
            draft.reject("Batches of a fixed size need that size.", key, DYNAMIC, mend={key: size})
        else:
            draft.derive(key, size, "As in the update.")
    elif share % draft[key]:
        message = f"{share * ranks} samples a mini-batch split into {share} a GPU, which {draft[key]} does not divide."
        draft.reject(message, key, MINI_BATCH, SAMPLES, mend={key: fitting(draft[key])})
