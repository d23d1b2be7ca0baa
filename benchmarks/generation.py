"""Generation alone, in vLLM with and without amdllm's decode step, on one otherwise idle GPU.

    python -m benchmarks.generation qwen-7b --tokenizer TOKENIZER --responses RESPONSES.jsonl
    python -m benchmarks.generation qwen-1.5b --tokenizer TOKENIZER --data train.jsonl
    python -m benchmarks.generation HuggingFaceTB/SmolLM2-135M-Instruct --data train.jsonl

An architecture of random_model.py gets dummy weights. With --responses it replays those, as workload Long does. With
--data it samples random tokens, to lengths around --mean-tokens, so that drafts cannot help. Any other model has its
own weights, and answers GSM8K's questions at temperature 1 until it stops. Every token's log-probability is returned.

An arm is `vllm` with options joined by +, or `amdllm` less the parts joined by -, as in `vllm+ngram3+triton_attention`
or `amdllm-speculation`. --together arms start side by side. After a short warm-up they take turns, for --rollouts
rollouts of new prompts each. Every rollout is added to benchmarks/results/generation.jsonl.
"""

import argparse
import json
import os
import tempfile
import time
from dataclasses import replace
from importlib.metadata import version
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

from amdllm.core.processes import ending_descendants
from amdllm.rl.fast.decoding.settings import PARTS, WORKER, Decoding, speculative_config
from amdllm.rl.planning.speed import GRAPH_SIZES, OWN_SCHEDULER
from benchmarks.random_model import ARCHITECTURES
from benchmarks.step.arms import NGRAM_DRAFTS
from benchmarks.step.recorded import Replayed, read_groups
from benchmarks.step.setting import Machine, positive
from benchmarks.step.workloads import WORKLOADS

STOCK_OPTIONS = {
    "triton_attention": {"attention_backend": "TRITON_ATTN"},
    "v1_runner": {},  # Set through VLLM_USE_V2_MODEL_RUNNER. Not for --responses, whose replay needs V2.
    **{name: {"speculative_config": config} for name, config in NGRAM_DRAFTS.items()},
}
RESULTS = Path(__file__).with_name("results") / "generation.jsonl"
MAX_GRAPH, MAX_LENGTH, WARM_UP_TOKENS = 512, 16384, 32
Request = tuple[list[int], dict[str, Any]]  # A prompt, and its sampling parameters.


def rollouts_of(given: argparse.Namespace) -> list[list[Request]]:
    """The requests of the warm-up, then those of each timed rollout.

    Each rollout has new prompts, since amdllm would draft from its earlier responses to a repeated one.
    """
    tokenizer, questions = AutoTokenizer.from_pretrained(given.tokenizer or given.model), []
    if given.responses:
        workload = Replayed.of("replayed", read_groups(given.responses, tokenizer))
    else:
        questions = [json.loads(line)["question"] for line in given.data.read_text().splitlines()]
        workload = replace(WORKLOADS["long_random"], prompts=given.prompts, response_tokens=given.mean_tokens)
    requests = []
    for index in range((1 + given.rollouts) * workload.prompts):
        row = workload.row(index, questions, tokenizer)
        script = row["extra_info"]
        prompt = script.get("prompt_ids") or tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)
        for sample, length in enumerate(script["lengths"]):
            wanted = {"max_tokens": length, "ignore_eos": True}
            if given.responses:
                wanted["extra_args"] = {"replay": script["response_ids"][sample]}
            elif given.model not in ARCHITECTURES:
                wanted = {"max_tokens": 2 * given.mean_tokens}
            requests.append((prompt if given.responses else prompt["input_ids"], wanted))
    size = workload.prompts * workload.samples
    return [requests[first : first + size] for first in range(0, len(requests), size)]


def engine_options(given: argparse.Namespace, arm: str, requests: list[Request], folder: str) -> dict[str, Any]:
    """This also sets the variables that the arm needs."""
    options: dict[str, Any] = {
        "model": given.model, "dtype": "bfloat16", "skip_tokenizer_init": given.model in ARCHITECTURES,
        "max_num_seqs": max(len(requests), MAX_GRAPH // 2), "max_num_batched_tokens": 8192,
        "kv_cache_memory_bytes": int(given.cache_gib * 2**30), "gpu_memory_utilization": 0.05,
        "compilation_config": {"cudagraph_capture_sizes": [size for size in GRAPH_SIZES if size <= MAX_GRAPH]},
    }  # fmt: skip
    if given.model in ARCHITECTURES:
        config = AutoConfig.for_model(**{"tie_word_embeddings": True} | ARCHITECTURES[given.model])
        config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
        config.save_pretrained(folder)
        options |= {"model": folder, "load_format": "dummy", "max_model_len": MAX_LENGTH}
    options |= {"logits_processors": ["benchmarks.step.replay:Replay"]} if given.responses else {}
    name, *stock_options = arm.split("+")
    for option in stock_options:
        options |= STOCK_OPTIONS[option]
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0" if "v1_runner" in stock_options else "1"
    if name.startswith("amdllm"):
        siblings = sum(prompt == requests[0][0] for prompt, _ in requests)
        longest = max(wanted["max_tokens"] for _, wanted in requests)
        parts = [part for part in PARTS if part not in name.split("-")]
        os.environ.update(
            (decoding := Decoding(parts, MAX_GRAPH, len(requests[0][0]), longest // 4, siblings)).as_env()
        )
        options |= {"worker_cls": WORKER, "scheduler_cls": OWN_SCHEDULER}
        options |= {"speculative_config": speculative_config()} if decoding.speculates else {}
    return options


def generate(llm: Any, requests: list[Request], **changes: Any) -> int:
    from vllm import SamplingParams

    wanted = [SamplingParams(**own | changes, logprobs=0, detokenize=False) for _, own in requests]
    results = llm.generate([{"prompt_token_ids": prompt} for prompt, _ in requests], wanted, use_tqdm=False)
    responses = [list(result.outputs[0].token_ids) for result in results]
    for response, (_, own) in zip(responses, requests, strict=True):
        if "extra_args" in own and response != own["extra_args"]["replay"][: len(response)]:
            raise SystemExit("A response differs from the text that it was to replay.")
    return sum(map(len, responses))


def time_rollout(llm: Any, requests: list[Request], is_ours: bool) -> dict[str, Any]:
    if is_ours:
        llm.collective_rpc("take_draft_counts")
    began, tokens = time.perf_counter(), generate(llm, requests)
    result = {"responses": len(requests), "tokens": tokens, "seconds": round(time.perf_counter() - began, 3)}
    steps, drafted, accepted = llm.collective_rpc("take_draft_counts")[0] if is_ours else (0, 0, 0)
    if drafted:
        result |= {"decode_steps": steps, "drafted": drafted, "accepted": accepted}
    machine = Machine.find(on_cpu=False).identity
    return result | {"hardware": torch.cuda.get_device_name(), "vllm": version("vllm"), "machine": machine}


def serve_arm(given: argparse.Namespace, arm: str, rollouts: list[list[Request]], parent: Connection) -> None:
    from vllm import LLM

    with tempfile.TemporaryDirectory() as folder:
        llm, is_ours = LLM(**engine_options(given, arm, rollouts[1], folder)), arm.startswith("amdllm")
        generate(llm, rollouts[0], max_tokens=WARM_UP_TOKENS)
        llm.reset_prefix_cache()
        parent.send(llm.collective_rpc("describe_decoding")[0] if is_ours else {})
        while True:  # The parent kills this process at the end. Shutting down earlier would disturb other arms.
            parent.send(time_rollout(llm, rollouts[parent.recv()], is_ours))


def measure(given: argparse.Namespace, arms: list[str], rollouts: list[list[Request]]) -> dict[str, list[dict]]:
    """Each arm's result for each rollout. An arm that fails is left out."""
    context, pipes, results = get_context("spawn"), {}, {}
    with ending_descendants():
        for arm in arms:
            ours, theirs = context.Pipe()
            context.Process(target=serve_arm, args=(given, arm, rollouts, theirs)).start()
            theirs.close()
            pipes[arm] = ours
        for arm, pipe in pipes.items():
            if receive(arm, pipe) is not None:  # Its engine is ready.
                results[arm] = []
        for rollout in range(1, len(rollouts)):
            for arm in list(results):
                if result := receive(arm, pipes[arm], rollout):
                    results[arm].append(result)
                    record(given, arm, result)
                else:
                    del results[arm]
    return results


def receive(arm: str, pipe: Connection, rollout: int | None = None) -> dict | None:
    """Ask an arm for a rollout, if one is given, and print its next message. Return None if its process has died."""
    try:
        if rollout is not None:
            pipe.send(rollout)
        message = pipe.recv()
    except (EOFError, OSError):
        print(f"{arm} has failed.", flush=True)
        return None
    print(json.dumps({"arm": arm} | message), flush=True)
    return message


def record(given: argparse.Namespace, arm: str, result: dict) -> None:
    text = f"replayed {given.responses.name}" if given.responses else "sampled"
    with RESULTS.open("a") as file:
        print(json.dumps({"model": Path(given.model).name, "text": text, "arm": arm} | result), file=file)


def print_summary(results: dict[str, list[dict]]) -> None:
    def total(arm: str, key: str) -> float:
        return sum(result.get(key, 0) for result in results[arm])

    speeds = {arm: total(arm, "tokens") / total(arm, "seconds") for arm in results}
    best = max((arm for arm in speeds if arm.startswith("vllm")), key=speeds.__getitem__, default=None)
    for arm, speed in speeds.items():
        line = f"{arm}: {speed:,.0f} tokens/s"
        if best:
            line += f", {speed / speeds[best]:.2f} times the fastest vLLM"
        if drafted := total(arm, "drafted"):
            line += f", {total(arm, 'accepted') / drafted:.0%} of draft tokens kept"
        print(line)


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--responses", type=Path, help="JSON Lines of a `prompt` and its `responses`")
    source.add_argument("--data", type=Path, help="GSM8K's training file, as JSON Lines")
    parser.add_argument("--tokenizer", help="by default the model's")
    parser.add_argument("--arms", nargs="+", default=["vllm", "vllm+ngram3", "amdllm"])
    parser.add_argument("--together", type=positive, default=1)
    parser.add_argument("--rollouts", type=positive, default=1)
    parser.add_argument("--prompts", type=int, default=16, help="with --data. Each has 8 responses")
    parser.add_argument("--mean-tokens", type=int, default=512, help="with --data. A real model's limit is twice this")
    parser.add_argument("--cache-gib", type=float, default=20)
    return parser.parse_args(argv)


if __name__ == "__main__":
    given, results = parse_arguments(), {}
    rollouts = rollouts_of(given)
    for first in range(0, len(given.arms), given.together):
        results |= measure(given, given.arms[first : first + given.together], rollouts)
    print_summary(results)
    raise SystemExit(len(results) < len(given.arms))
