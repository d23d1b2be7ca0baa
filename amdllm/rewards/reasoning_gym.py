"""Score a response with the verifier of its reasoning-gym task."""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any

from reasoning_gym import get_score_answer_fn

from amdllm.rewards.text import conclusion, final_answer

_verifier_of = cache(get_score_answer_fn)


def compute_score(solution_str: str, extra_info: Mapping[str, Any], **_: Any) -> dict[str, Any]:
    """Many tasks give partial credit. `acc` is true only for a full score."""
    if "entry" not in extra_info:
        raise LookupError("the row is not from a source such as reasoning-gym:TASK")
    entry = json.loads(extra_info["entry"])
    verify = _verifier_of(entry["metadata"]["source_dataset"])
    answers = dict.fromkeys([conclusion(solution_str).strip(), final_answer(solution_str)])
    score = max((float(verify(answer, entry)) for answer in answers if answer), default=0.0)
    return {"score": score, "acc": score >= 1, "has_tags": "</answer>" in solution_str}
