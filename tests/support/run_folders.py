"""Made-up run folders, and the page that is made of them."""

import json
from html.parser import HTMLParser

import yaml

from amdllm.core.runs.metrics import REWARD
from amdllm.core.runs.rollouts import RolloutWriter
from amdllm.reporting.files import find_runs
from amdllm.reporting.page import Contents, render
from amdllm.tuned_files.gemm.shape import GemmShape
from amdllm.tuned_files.gemm.table import GEMMS, TUNABLEOP
from amdllm.tuning.gemm.session import GemmRunnerInfo, GemmStack, ShapeResult
from amdllm.tuning.gemm.tuner import write_results
from amdllm.tuning.trials import Failure, Rounds


def write(folder, files):
    """A list is JSON Lines, and text is written as it is."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        elif isinstance(content, dict):
            content = yaml.safe_dump(content) if name.endswith(".yaml") else json.dumps(content)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def state(kind="train", status="finished", step=10, **more):
    return {"format": 1, "kind": kind, "status": status, "step": step, "model": "made up", **more}


def training_step(step, gain=1.0):
    times = {"timing_s/step": 10, "timing_s/gen": 6, "timing_s/update_actor": 3, "perf/throughput": 500}
    learning = {REWARD: gain * step / 10, "reward/format/mean": 1, "actor/entropy": 2 / step, "actor/kl_loss": 0.01}
    validation = {"val-core/sums/acc/mean@1": step / 20, "timing_s/testing": 5} if step % 5 == 0 else {}
    return {"step": step, "response_length/mean": 40, "odd/one_out": -step, **learning, **times, **validation}


def validation_row(prompt, text, score):
    return {"input": prompt, "output": text, "gts": "4", "score": score}


def with_rollouts(folder):
    """Three steps, each of two groups of two. A response's reward is its number in the step."""
    writer = RolloutWriter(folder, 10**6, 10**6)
    for step in (1, 2, 3):
        samples = [
            {"row": n // 2, "prompt": f"prompt {n // 2}", "response": f"response {n} of step {step}"}
            | {"reward": n, "advantage": n % 2 - 0.5, "acc": n > 1}
            for n in range(4)
        ]
        writer.write(step, [samples[:2], samples[2:]])
    return folder


def training_run(folder, lr=1e-6, gain=1.0, **more):
    config = {"run": {"dir": str(folder)}, "trainer": {"default_local_dir": f"{folder}/checkpoints"}, "lr": lr}
    config["trainer"]["experiment_name"] = folder.name
    config["trace"] = {"experiment_name": folder.name}
    plan = {
        "problems": [{"message": "The batch is small.", "fix": "data.train_batch_size=64"}],
        "workarounds": [{"name": "small_graphs", "reason": "Large graphs crash.", "source": "a guide"}],
        "derived": [{"key": "data.seed", "value": 42, "reason": "verl leaves it unseeded."}],
    }
    files = {
        "run.json": state(**more),
        "config.yaml": config,
        "plan.json": plan,
        "metrics.jsonl": [training_step(step, gain) for step in range(1, 11)],
        "validation/0.jsonl": [validation_row("2 + 2?", "five", 0), validation_row("1 + 3?", "four", 1)],
        "validation/5.jsonl": [validation_row("2 + 2?", "halfway", 0)],
        "validation/10.jsonl": [validation_row("1 + 3?", "four", 1), validation_row("2 + 2?", "It is four.", 1)],
    }
    return write(folder, files)


def expert_run(folder, device="Made up"):
    def choice(baseline_us, us):
        times = {"baseline_us": baseline_us, "us": us, "noise": 0.005, "floor_us": 5.0}
        return {"config": {"BLOCK_SIZE_M": 16}, "outcome": "tuned", "trials": 3, **times}

    evidence = {"file": "E=8.json", "timed": "on vLLM's kernel", "device": {"name": device}, "stack": "a"}
    evidence |= {"versions": {"triton": "3.7", "vllm": "0.27"}, "baseline": "vLLM's default"}
    evidence["batch_sizes"] = {"1": choice(20.0, 10.0), "2": {"outcome": "not searched"}, "64": choice(80.0, 64.0)}
    timings = [(1, 20.0), (64, 80.0), (1, None), (64, 64.0), (1, 10.0), (64, 70.0)]
    trials = [{"tokens": tokens, "us": us, "stack": "a", "failure": None if us else "hung"} for tokens, us in timings]
    files = {"run.json": state("tune", step=6), "evidence.json": {"format": 1, "files": [evidence]}}
    return write(folder, files | {"trials.jsonl": [*trials, {"tokens": 1, "us": 1.0, "stack": "stale"}]})


def gemm_run(folder, detail="It gave NaN."):
    def timed(baseline_us, us):
        row = {"operator": "Gemm", "sizes": str(us), "solution": "7", "ms": "1"}
        return ShapeResult(row, Rounds([baseline_us] * 2, [baseline_us] * 2, [us] * 2))

    shapes = [GemmShape(tokens, 4096, 1024, "bfloat16", None) for tokens in (8, 64, 512)]
    results = dict(
        zip(shapes, [timed(20, 10), timed(30, 30), ShapeResult(failure=Failure("wrong", detail))], strict=True)
    )
    info = GemmRunnerInfo(GemmStack("Made up", "gfx942", 304, TUNABLEOP, "", "", "", ""), "")
    write_results(folder / GEMMS, info, results, dict.fromkeys(shapes, 100), gpus=1)
    trials = [
        {"tokens": shape.tokens, "stack": "a", "kernel": "gemm", "shape": shape._asdict()}
        | {"us": result.rebenchmark.us, "rounds": vars(result.rounds)}
        for shape, result in results.items()
        if result.rebenchmark
    ]
    environment = {"platform": "mi300x", "nodes": []}
    return write(folder, {"run.json": state("tune", step=3), "trials.jsonl": trials, "environment.json": environment})


def ab_run(folder, status="finished"):
    rates = {"stock": [1000.0, 1010.0], "tuned": [1100.0, 1115.0]}
    arms = {name: {"tokens_per_s": sum(runs) / 2, "runs": runs} for name, runs in rates.items()}
    arms["tuned"] |= {"ratio": {"value": 1.102, "low": 1.077, "high": 1.127}, "verdict": "faster"}
    return write(folder, {"run.json": state("ab", status, 4, tokens_per_s=rates), "result.json": arms})


class Page(HTMLParser):
    """The text that a reader sees, and the data of the charts."""

    def __init__(self, html):
        super().__init__()
        self.html, self._tag, self._texts, self.tags = html, None, [], set()
        self.feed(html)
        self.text = " ".join(" ".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self._tag = "data" if ("id", "data") in attributes else tag
        self.tags.add(tag)

    def handle_data(self, text):
        if self._tag == "data" and text.strip():
            self.data = json.loads(text)
        elif self._tag not in ("script", "style"):
            self._texts.append(text)

    def lines(self, label):
        """The points of each line with this label."""
        stored = [line["series"] for chart in self.data["charts"] for line in chart["lines"] if line["label"] == label]
        return [dict(zip(self.data["series"][n]["x"], self.data["series"][n]["y"], strict=True)) for n in stored]

    def lacks(self, *texts):
        return [text for text in texts if text not in self.text]


def page_of(*folders):
    return Page(render(Contents.of(find_runs(folders))))
