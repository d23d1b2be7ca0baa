"""The reward model of a training run: what it is, how it is served, and whether it can read the answers."""

import math
from typing import Any

from omegaconf import OmegaConf

from amdllm.models.size import ModelSize
from amdllm.planning import models
from amdllm.planning.draft import JUDGE, Draft
from amdllm.planning.lengths import longest_sequence
from amdllm.planning.rehearsal import KEY, OUR_MODULES
from amdllm.planning.site import Reach, Site
from amdllm.problems import error, warning
from amdllm.rewards.scorer import BY_MODEL, Scorer

SWITCH, PATH, POOL = f"{JUDGE}.enable", f"{JUDGE}.model_path", f"{JUDGE}.enable_resource_pool"
ENGINE, CONTEXT = f"{JUDGE}.rollout.name", f"{JUDGE}.rollout.max_model_len"
GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
TOKENIZER_MARGIN = 2  # Its tokenizer and its template are not the policy's.


def follow_scorer(draft: Draft) -> None:
    named = draft[KEY]
    if BY_MODEL in (list(named) if OmegaConf.is_config(named) else [named]) and not draft[SWITCH]:
        draft.derive(SWITCH, True, f"{KEY} names it.")
        if not draft[SWITCH]:
            draft.reject("The scorer names the reward model, which is off.", SWITCH, KEY, mend={SWITCH: True})


def check_serving(draft: Draft, site: Site) -> None:
    if not draft[SWITCH]:
        return
    if not draft[PATH]:
        draft.problems.append(error("The reward model is on, and none is named.", PATH, fix=f"{PATH}=RUN_OR_MODEL"))
    on_cpu = site.platform == "cpu"
    if on_cpu != (draft[ENGINE] == "transformers"):
        message = "On a CPU only transformers can score." if on_cpu else "transformers scores on CPUs only."
        draft.reject(message, ENGINE, mend={ENGINE: "transformers" if on_cpu else "vllm"})
    if draft[POOL] and on_cpu:
        draft.reject("A pool of its own needs GPUs.", POOL, mend={POOL: False})
    elif draft[POOL] and draft[key := f"{JUDGE}.nnodes"] < 1:
        draft.reject("The reward model's own pool has no nodes.", key, mend={POOL: False})


def read_judge(draft: Draft, scorer: Scorer | None, reach: Reach) -> ModelSize | None:
    """A function of the user's that calls the servers itself may want any kind of model."""
    if not (draft[SWITCH] and draft[PATH]):
        return None
    is_asked = scorer is None or scorer.asks_model
    if scorer and not is_asked and "custom" in scorer.weights:
        _check_own_calls(draft, scorer)
    config, size = models.read_model(draft, PATH, reach)
    if is_asked and config:
        _check_head(draft, config)
        if models.lacks_template(draft[PATH]):
            message = f"{draft[PATH]} has no chat template, which verl needs to show it a prompt and its answer."
            draft.problems.append(error(message, PATH, fix="put a chat_template.jinja into a copy of its folder"))
    if size and size.positions:
        _check_context(draft, size.positions, is_asked)
    return size


def _check_own_calls(draft: Draft, scorer: Scorer) -> None:
    if str(scorer.path).startswith(OUR_MODULES):
        draft.reject("The recipe's function would never ask the reward model.", SWITCH, KEY, mend={KEY: BY_MODEL})
    elif draft[ENGINE] == "transformers":
        message = "On a CPU the reward model has no server for your function to call, and nothing else asks it."
        draft.reject(message, SWITCH, KEY, mend={KEY: {BY_MODEL: 1} | scorer.weights})


def _check_head(draft: Draft, config: dict[str, Any]) -> None:
    architecture = next(iter(config.get("architectures") or ()), "")
    if architecture.endswith(GENERATORS):
        message = f"{draft[PATH]} is a {architecture}, which writes text and gives no score."
        draft.problems.append(error(message, PATH, fix=f"{PATH}= a run of `amdllm reward_model`, or a classifier"))
    elif len(labels := config.get("id2label") or {}) > 1:
        last = labels.get(str(len(labels) - 1))
        message = f"{draft[PATH]} has {len(labels)} labels, and the reward is the logit of the last, '{last}'."
        draft.problems.append(warning(message, PATH, fix="none, if that label means a good answer"))


def _check_context(draft: Draft, positions: int, is_asked: bool) -> None:
    if (draft[CONTEXT] or 0) > positions:
        draft.reject(f"The reward model has only {positions} positions.", CONTEXT, mend={CONTEXT: positions})
    if not is_asked:
        return
    longest = longest_sequence(draft)
    enough = min(positions, 1024 * math.ceil(TOKENIZER_MARGIN * longest / 1024))
    draft.derive(CONTEXT, enough, "Room for a prompt and its answer. Its KV cache must hold one such chat.")
    if (context := draft[CONTEXT] or positions) < longest:
        message = f"The reward model reads {context} tokens, and a chat may have {longest}. A longer one gets no score."
        fix = f"lower data.max_response_length{f', or raise {CONTEXT}' if context < positions else ''}"
        draft.problems.append(warning(message, PATH, CONTEXT, fix=fix))
