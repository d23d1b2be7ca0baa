"""A simulation of one rollout on several replicas, for each way of assigning responses to them. Nothing is generated.

    python -m benchmarks.replica_balance [--draws N]

The model is Qwen3-8B, with one MI300X-like GPU for each replica. A decode step reads the weights and every live
response's KV cache, or multiplies if that takes longer. As in vLLM, a replica admits responses in order while its cache
has space, and preempts the newest when it is full. That one is prefilled again later.

Lengths are log-normal, fitted to Qwen3-4B's responses to AIME in AutoTTS's data (github.com/zhengkid/AutoTTS): a median
of 12,700 tokens and a 90th percentile of 29,900, with the prompt explaining 78% of the variance of the log length.
"""

import argparse
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

REPLICAS, GROUP = 8, 8
PARAMETERS, KV_BYTES, CACHE_TOKENS = 8.2e9, 147_456, 700_000
BYTES_PER_S, FLOPS = 4e12, 600e12
SIGMA_BETWEEN, SIGMA_WITHIN = 0.59, 0.31
STRIDE = 32  # Decode steps that are simulated as one.


@dataclass(frozen=True)
class Workload:
    prompts: int
    prompt_tokens: int
    median_tokens: int
    max_tokens: int


WORKLOADS = {
    "32 prompts, 16,384 tokens": Workload(32, 150, 12_700, 16_384),
    "128 prompts, 16,384 tokens": Workload(128, 150, 12_700, 16_384),
    "128 prompts, 32,768 tokens": Workload(128, 150, 12_700, 32_768),
    "128 prompts of 8,192 tokens, responses of 2,048": Workload(128, 8192, 2048, 8192),
    "128 prompts of 1,024 tokens, responses of 256": Workload(128, 1024, 256, 1024),
    "512 prompts of 4,096 tokens, responses of 256": Workload(512, 4096, 256, 1024),
}


@dataclass
class Response:
    group: int
    tokens: int
    generated: int = 0


@dataclass
class Replica:
    prompt_tokens: int
    clock_s: float = 0.0
    waiting: deque[Response] = field(default_factory=deque)
    running: list[Response] = field(default_factory=list)

    @property
    def cached_tokens(self) -> int:
        """A group's prompt is stored once."""
        prompts = len({each.group for each in self.running}) * self.prompt_tokens
        return prompts + sum(each.generated for each in self.running)

    def advance(self) -> list[Response]:
        """Take some decode steps, and return the responses that ended."""
        self._preempt()
        self._admit()
        read_tokens = sum(self.prompt_tokens + each.generated for each in self.running)
        layers_s = max(2 * PARAMETERS / BYTES_PER_S, 2 * PARAMETERS * len(self.running) / FLOPS)
        self.clock_s += STRIDE * (layers_s + read_tokens * KV_BYTES / BYTES_PER_S)
        for each in self.running:
            each.generated += STRIDE
        ended = [each for each in self.running if each.generated >= each.tokens]
        self.running = [each for each in self.running if each.generated < each.tokens]
        return ended

    def _preempt(self) -> None:
        while self.cached_tokens > CACHE_TOKENS:
            self.waiting.appendleft(self.running.pop())

    def _admit(self) -> None:
        """vLLM's prefix cache may still hold part of a preempted response, which is ignored here."""
        free, groups = CACHE_TOKENS - self.cached_tokens, {each.group for each in self.running}
        while self.waiting:
            tokens = self.waiting[0].generated + self.prompt_tokens * (self.waiting[0].group not in groups)
            if tokens + STRIDE * len(self.running) > free:
                return
            groups.add(self.waiting[0].group)
            self.running.append(self.waiting.popleft())
            self.clock_s += 2 * PARAMETERS * tokens / FLOPS
            free -= tokens


Groups = list[list[Response]]


def run(replicas: list[Replica], on_end: Callable[[Response], None] = lambda _: None) -> float:
    while busy := [each for each in replicas if each.running or each.waiting]:
        replica = min(busy, key=lambda each: each.clock_s)
        for each in replicas:
            each.clock_s = max(each.clock_s, replica.clock_s)
        for response in replica.advance():
            on_end(response)
    return max(each.clock_s for each in replicas)


def fewest_in_flight(groups: Groups, replicas: list[Replica]) -> float:
    """verl's rule. Its eight agent workers send their shares at once, so their requests interleave at random."""
    shares = [deque(each for group in groups[worker::8] for each in group) for worker in range(8)]
    turns = np.random.default_rng(0).permutation([worker for worker, share in enumerate(shares) for _ in share])
    for number, worker in enumerate(turns):
        replicas[number % len(replicas)].waiting.append(shares[worker].popleft())
    return run(replicas)


def whole_groups(groups: Groups, replicas: list[Replica]) -> float:
    for number, group in enumerate(groups):
        replicas[number % len(replicas)].waiting.extend(group)
    return run(replicas)


def spread_groups(groups: Groups, replicas: list[Replica]) -> float:
    """Every replica gets the same prompts, and so the same predictable part of the lengths."""
    for number, response in enumerate(each for group in groups for each in group):
        replicas[number % len(replicas)].waiting.append(response)
    return run(replicas)


def after_a_first_sibling(groups: Groups, replicas: list[Replica]) -> float:
    """When a group's first response ends, the rest go to the replica with the least predicted work left."""
    predicted: dict[int, int] = {}

    def work_left(replica: Replica) -> int:
        assigned = [each for each in (*replica.running, *replica.waiting) if each.group in predicted]
        return sum(max(predicted[each.group] ** 2 - each.generated**2, 0) for each in assigned)

    def send_the_rest(first: Response) -> None:
        if first.group not in predicted:
            predicted[first.group] = first.tokens
            min(replicas, key=work_left).waiting.extend(groups[first.group][1:])

    for number, group in enumerate(groups):
        replicas[number % len(replicas)].waiting.append(group[0])
    return run(replicas, send_the_rest)


def known_lengths(groups: Groups, replicas: list[Replica]) -> float:
    """Whole groups, the longest first, given every length beforehand. No real rule knows as much."""
    work = [0] * len(replicas)
    for group in sorted(groups, key=lambda group: -sum(each.tokens**2 for each in group)):
        least = int(np.argmin(work))
        work[least] += sum(each.tokens * (each.tokens / 2 + replicas[least].prompt_tokens) for each in group)
        replicas[least].waiting.extend(group)
    return run(replicas)


RULES = (fewest_in_flight, spread_groups, whole_groups, after_a_first_sibling, known_lengths)


def simulate(rule: Callable[[Groups, list[Replica]], float], workload: Workload, seed: int) -> float:
    random = np.random.default_rng(seed)
    logs = random.normal(0, SIGMA_BETWEEN, (workload.prompts, 1)) + random.normal(
        0, SIGMA_WITHIN, (workload.prompts, GROUP)
    )
    lengths = np.minimum(workload.median_tokens * np.exp(logs), workload.max_tokens).astype(int)
    groups = [[Response(number, tokens) for tokens in row] for number, row in enumerate(lengths.tolist())]
    return rule(groups, [Replica(workload.prompt_tokens) for _ in range(REPLICAS)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--draws", type=int, default=5)
    draws = range(parser.parse_args().draws)
    print("simulated speed-up over verl's rule: " + ", ".join(rule.__name__ for rule in RULES[1:]))
    for name, workload in WORKLOADS.items():
        verl_s, *others_s = (np.mean([simulate(rule, workload, seed) for seed in draws]) for rule in RULES)
        print(f"{name} ({verl_s:.0f} s): " + ", ".join(f"{verl_s / each:.2f}" for each in others_s))


if __name__ == "__main__":
    main()
