"""What the benchmarks of speculative decoding call in vLLM, in Triton's interpreter."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm import SamplingParams

from amdllm.kernels.paged_attention import default_tile
from benchmarks.paged_attention import HEAD_SIZE, Case


@pytest.mark.parametrize("queries", [1, 4])
def test_vllms_triton_attention_reads_the_same_batch_in_the_same_way(queries):
    case = Case([70, 20], 0, queries, torch.float16)
    torch.testing.assert_close(case.amdllm(default_tile(HEAD_SIZE))(), case.triton_attn()(), atol=2e-3, rtol=0)


def test_replay_makes_vllm_accept_a_draft_as_far_as_it_equals_the_recorded_text():
    interface = pytest.importorskip("vllm.v1.worker.gpu.sample.logits_processor.interface", reason="new in vLLM 0.32")
    from vllm.v1.worker.gpu.sample.logits_processor.loader import build_custom_logits_processors
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

    slots = SimpleNamespace(device="cpu", max_num_reqs=2, vocab_size=64, prefill_len=None, total_len=None)
    slots.all_token_ids, slots.prompt_len = (
        SimpleNamespace(gpu=torch.empty(2, 16)),
        SimpleNamespace(np=np.array([0, 5])),
    )
    (replay,) = build_custom_logits_processors(None, slots, False, ["benchmarks.step.replay:Replay"])
    assert replay.add_request(1, SamplingParams(extra_args={"replay": [10, 11, 12, 13, 14]}))

    fed, positions, rows = torch.tensor([10, 11, 12, 40]), torch.arange(5, 9), torch.arange(4)
    slot, each_slot = torch.tensor([1]), torch.tensor([1] * 4)
    logits = replay.apply(
        torch.randn(4, 64), interface.LogitsContext(each_slot, slot, None, rows, fed, positions, None)
    )
    sampled, counts = rejection_sample(
        logits, None, fed, torch.tensor([0, 4]), positions, slot, each_slot, rows, torch.ones(2), torch.arange(2), 3
    )
    assert sampled[0, : counts[0]].tolist() == [11, 12, 13]
