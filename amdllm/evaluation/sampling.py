"""How answers are drawn."""

import hashlib
from argparse import Namespace
from dataclasses import dataclass

from amdllm.evaluation.questions import Question
from amdllm.evaluation.runs import Run, setting
from amdllm.planning.draft import ROLLOUT
from amdllm.problems import refusal

SAMPLES, MOST_TOKENS = 8, 1024
GREEDY_BELOW = 1e-5  # As in vLLM.


@dataclass(frozen=True)
class Sampling:
    samples: int
    ks: list[int]
    temperature: float
    top_p: float
    top_k: int  # 0 is no limit.
    max_tokens: int
    seed: int

    def seeds(self, question: Question) -> list[int]:
        """From what is asked, so that the other questions, and their order, change no answer."""
        texts = (f"{self.seed} {question.key} {sample}" for sample in range(self.samples))
        return [int.from_bytes(hashlib.sha256(text.encode()).digest()[:7]) for text in texts]


def choose_sampling(flags: Namespace, run: Run | None) -> Sampling:
    """As the run's validation. That is greedy by default, which gives no pass@k, and then as its rollout."""
    section = f"{ROLLOUT}.val_kwargs" if setting(run, f"{ROLLOUT}.val_kwargs.temperature") else ROLLOUT
    temperature, top_p, top_k = (
        setting(run, f"{section}.{name}", usual) if getattr(flags, name) is None else getattr(flags, name)
        for name, usual in {"temperature": 1.0, "top_p": 1.0, "top_k": 0}.items()
    )
    is_greedy, highest_k = temperature < GREEDY_BELOW, max(flags.k or [1])
    samples = flags.samples or (1 if is_greedy else max(SAMPLES, setting(run, f"{ROLLOUT}.val_kwargs.n", 1), highest_k))
    if is_greedy and max(samples, highest_k) > 1:
        raise refusal("At temperature 0 every sample is the same.", fix="--temperature 1, or neither --samples nor --k")
    if highest_k > samples:
        raise refusal(f"pass@{highest_k} cannot be estimated from {samples} samples.", fix=f"--samples {highest_k}")
    ks = sorted({1, *(flags.k or [samples, *(2**power for power in range(samples.bit_length()))])})
    max_tokens = flags.max_tokens or setting(run, f"{ROLLOUT}.response_length", MOST_TOKENS)
    return Sampling(samples, ks, 0.0 if is_greedy else temperature, top_p, max(top_k, 0), max_tokens, flags.seed)
