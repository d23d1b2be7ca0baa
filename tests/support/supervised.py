"""`sft` and `reward_model` without Ray: plans, and the real worker as the only rank, in this process."""

import io
import json
import math
import os
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
from rich.console import Console
from threadpoolctl import threadpool_limits

from amdllm.core.problems import Refusal
from amdllm.core.runs.events import Metrics
from amdllm.core.runs.folder import NO_REPORT
from amdllm.supervised.arguments import TrainArgs
from amdllm.supervised.command import run_supervised
from amdllm.supervised.plan import plan_supervised
from amdllm.supervised.run import DpoRun, RewardModelRun, SftRun
from tests.support.commands import Run
from tests.support.plans import composed, node

VERSIONS = {"transformers": "5.10.4", "accelerate": "1.16.0"}
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
KINDS = {"sft": SftRun, "dpo": DpoRun, "reward_model": RewardModelRun}


def planned(command, *argv, nodes=None, shell=None):
    job = composed(*map(str, argv), needs_verl=False)
    return plan_supervised(command, job, nodes or [node("cpu", versions=VERSIONS)], shell or {})


def refused(command, *argv, **options):
    with pytest.raises(Refusal) as caught:
        planned(command, *argv, **options).refuse_if_broken()
    return str(caught.value)


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def train_here(command, folder, *argv, stop_at=None, work=None):
    """Train in this process, or through `work`, which returns the events. A stop is requested in step `stop_at`."""

    @contextmanager
    def begin(run, is_restart):
        yield _Replay(work(TrainArgs.of(run)) if work else _work(TrainArgs.of(run), stop_at))

    argv = [f"+recipe={command}_tiny", "trainer.n_gpus_per_node=1", *map(str, argv), f"run.dir={folder}"]
    with mock.patch.multiple(
        run_supervised.__module__, begin_attempt=begin, compose_job=lambda argv, **_: composed(*argv)
    ):
        console = Console(file=io.StringIO(), record=True, soft_wrap=True)
        result = run_supervised(KINDS[command], argv, console, leave_report=lambda *_: NO_REPORT)
    return Run(folder, console.export_text()), result


def _work(train_args, stop_at):
    import torch.distributed as dist
    from accelerate.state import AcceleratorState

    from amdllm.supervised.worker import work

    posted = []

    def seconds_left():
        is_asked = stop_at is not None and any(isinstance(e, Metrics) and e.step == stop_at - 1 for e in posted)
        return 100 if is_asked else math.inf

    mailbox = SimpleNamespace(
        post=SimpleNamespace(remote=posted.append), seconds_left=SimpleNamespace(remote=seconds_left)
    )
    with tempfile.TemporaryDirectory() as folder, mock.patch("ray.get", lambda value: value), threadpool_limits(1):
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
            dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=0, world_size=1)
        try:
            work(train_args, mailbox, ray_train="none")
        except Exception:
            assert isinstance(posted[-1], Exception)
        finally:
            dist.destroy_process_group()
            AcceleratorState._reset_state(reset_partial_state=True)
    return [*posted, KeyboardInterrupt()] if stop_at else posted


class _Replay:
    is_over = False

    def __init__(self, events):
        self._events = events

    def next_event(self, timeout_s):
        if isinstance(event := self._events.pop(0), BaseException):
            raise event
        self.is_over = not self._events
        return event


def write_chat_model(folder, template=CHATML):
    """Write a model that ends documents and turns with different tokens, like Qwen, and adds a BOS, like Llama."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    from tests.support.models import random_model

    special, letters = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"], sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(special + letters)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    core.add_special_tokens(special)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    random_model("llama", max_position_embeddings=512, tie_word_embeddings=True).save_pretrained(folder)
    return folder
