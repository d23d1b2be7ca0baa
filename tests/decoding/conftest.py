"""The real engine of vLLM 0.32 with amdllm's decode step: on a GPU if there is one, or else interpreted."""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from amdllm.rl.fast.decoding.settings import PARTS, STEPS, WORKER, Decoding, speculative_config
from amdllm.rl.planning.speed import OWN_SCHEDULER

ON_GPU = torch.cuda.is_available()
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_USE_V2_MODEL_RUNNER="1")
if not ON_GPU:
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    pytest.MonkeyPatch().syspath_prepend(Path(__file__).parents[1] / "support/interpreted_vllm")


class Engine:
    def __init__(self, llm):
        self.llm, self.scheduler = llm, llm.llm_engine.engine_core.engine_core.scheduler

    def draft(self, choose, steps=STEPS):
        """Replace the choice of the drafts' length, which follows timings, by a function of the batch size."""
        self.scheduler.draft_lengths.choose, self.scheduler.max_steps = choose, steps
        self.take_counts()

    def take_counts(self):
        return self.llm.collective_rpc("take_draft_counts")[0]

    def generate(self, prompts, **settings):
        from vllm import SamplingParams

        wanted = SamplingParams(**{"logprobs": 0, "detokenize": False} | settings)
        results = self.llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], wanted, use_tqdm=False)
        return [result.outputs[0] for result in results]


@pytest.fixture(scope="session")
def start_engine():
    """Every part that passes its check is used, whether or not it is the faster."""
    pytest.importorskip("vllm", minversion="0.32")
    from vllm import LLM
    from vllm.model_executor.models import registry

    @contextmanager
    def start(model, max_tokens, **options):
        options |= {"worker_cls": WORKER, "scheduler_cls": OWN_SCHEDULER, "speculative_config": speculative_config()}
        graphs = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [4, 16, max_tokens]}
        options |= {"compilation_config": graphs} if ON_GPU else {"enforce_eager": True}
        with (
            mock.patch.dict(os.environ, Decoding(list(PARTS), max_tokens, 16, 16, 2).as_env()),
            mock.patch.object(registry, "_run_in_subprocess", lambda function: function()),
            mock.patch("amdllm.kernels.choice.fastest", lambda seconds: "amdllm"),
        ):
            llm = LLM(str(model), logprobs_mode="processed_logprobs", gpu_memory_utilization=0.05, **options)
        (path,) = llm.collective_rpc("describe_decoding")
        assert not path["notices"] and "amdllm" == path["sampler"] == path["drafts"] and path["steps"] > 1, path
        assert {choice.split()[0] for choice in path["attention"]} == {"amdllm"}
        yield Engine(llm)
        llm.llm_engine.engine_core.shutdown()

    return start
