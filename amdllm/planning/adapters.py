"""LoRA, which each of verl's engines reads from keys of its own."""

from amdllm.config.workarounds import load_workarounds, version_is_in
from amdllm.planning.draft import ACTOR, MODEL, ROLLOUT, Draft
from amdllm.planning.site import Site
from amdllm.problems import error

FSDP_KEYS = {"rank": f"{MODEL}.lora_rank", "alpha": f"{MODEL}.lora_alpha"}
MEGATRON_KEYS = {"rank": f"{MODEL}.lora.rank", "alpha": f"{MODEL}.lora.alpha"}
MERGE = f"{MODEL}.lora.merge"
LAYERED, LOAD_FORMAT = f"{ROLLOUT}.layered_summon", f"{ROLLOUT}.load_format"
MOST_RANK = 512  # vLLM's.


def check_adapter(draft: Draft, site: Site) -> None:
    _check_keys(draft)
    if not draft.lora_rank or draft[MERGE]:
        return
    if (reason := _why_only_merged(draft, site)) and draft.is_given(MERGE):
        draft.reject(reason, MERGE, mend={MERGE: True})
    elif reason:
        draft.derive(MERGE, True, reason)
    elif draft.lora_rank > MOST_RANK and draft[f"{ROLLOUT}.name"] == "vllm":
        message = f"vLLM takes adapters up to rank {MOST_RANK}, so one of {draft.lora_rank} must be merged."
        draft.reject(message, FSDP_KEYS["rank"], mend={MERGE: True})
    elif draft[LAYERED] and draft[FSDP_KEYS["rank"]] and "dummy" in draft[LOAD_FORMAT]:
        message = "Gathering by layers sends only the adapter, so the rollout must load the model by itself."
        draft.reject(message, LAYERED, LOAD_FORMAT, mend={LOAD_FORMAT: "safetensors"})


def settle_gathering(draft: Draft) -> None:
    """verl finds no adapter in FSDP1's flat layers, and then gathers to the host, which one rank's FSDP1 refuses."""
    if draft.lora_rank and not draft[MERGE] and draft.ranks == 1 and draft[f"{ACTOR}.strategy"] == "fsdp":
        draft.replace(LAYERED, False, "One GPU has nothing to gather, and verl fails there when FSDP1 tries.")


def _why_only_merged(draft: Draft, site: Site) -> str | None:
    if site.platform == "cpu":
        return "On a CPU the rollout takes only an adapter that is merged."
    if draft[f"{ROLLOUT}.name"] == "sglang" and not draft.is_given(MERGE):
        return "verl's manual asks for a merged adapter with SGLang."
    if draft[f"{ACTOR}.strategy"] == "fsdp" and version_is_in(site.nodes[0].versions.get("peft"), "==0.21.*"):
        return "Under FSDP1, peft 0.21 finds no adapter for verl to send. 0.20 and 0.22 do."
    for entry in load_workarounds():
        if entry.settings.get(MERGE) and entry.applies(draft.config, site.nodes[0].versions, {}):
            return f"{entry.reason} (workarounds.{entry.name})"
    return None


def _check_keys(draft: Draft) -> None:
    strategy = draft[f"{ACTOR}.strategy"]
    read, unread = (MEGATRON_KEYS, FSDP_KEYS) if strategy == "megatron" else (FSDP_KEYS, MEGATRON_KEYS)
    if draft[read["rank"]] > 0:
        return
    if draft[unread["rank"]] > 0:
        message = f"With {strategy} the trainer reads only {read['rank']}, so it would train every weight."
        moved = {read[name]: draft[key] for name, key in unread.items() if draft.is_given(key)}
        draft.reject(message, unread["rank"], mend={unread["rank"]: 0} | moved)
    elif draft[key := f"{MODEL}.lora_adapter_path"] and read is FSDP_KEYS:
        fix = f"set {read['rank']} to the r in its adapter_config.json"
        draft.problems.append(error("Without a rank, verl loads no adapter and trains every weight.", key, fix=fix))
