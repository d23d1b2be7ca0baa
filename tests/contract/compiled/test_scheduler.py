"""Our scheduler beside vLLM's own, on made-up outputs of a model."""

from collections import defaultdict
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm import SamplingParams
from vllm.config import CacheConfig, DeviceConfig, SchedulerConfig, VllmConfig
from vllm.sampling_params import RequestOutputKind
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec, MambaSpec
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from amdllm.rl.fast.vllm_scheduler import make_scheduler
from tests.support.models import write_random_model

BLOCK, BLOCKS, STOP = 16, 24, 1  # Too few blocks for all the responses, so that some are preempted.
WHOLE = {"output_kind": RequestOutputKind.FINAL_ONLY}
KINDS = {
    "whole, scored": WHOLE | {"logprobs": 0},
    "whole": WHOLE,
    "streamed": {"logprobs": 0},
    "with alternatives": WHOLE | {"logprobs": 1},
    "with a stop string": WHOLE | {"stop": ["end"]},
}


@pytest.fixture(params=[True, False], ids=["async", "sync"])
def config(request, model_config, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")
    write_random_model(tmp_path, "llama", max_position_embeddings=256)
    model = model_config(tmp_path)
    sizes = {"max_model_len": 256, "max_num_batched_tokens": 40, "max_num_seqs": 12, "is_encoder_decoder": False}
    config = VllmConfig(device_config=DeviceConfig("cpu"), cache_config=CacheConfig(block_size=BLOCK))
    config.model_config, config.scheduler_config = model, SchedulerConfig(**sizes, async_scheduling=request.param)
    config.cache_config.num_gpu_blocks = BLOCKS
    init_none_hash(sha256)
    return config


def requests():
    random, hasher = Random(0), get_request_block_hasher(BLOCK, sha256)
    for number, (kind, settings) in enumerate([*KINDS.items()] * 6):
        wanted = SamplingParams(max_tokens=random.choice([1, 2, 40, 90]), stop_token_ids=[STOP], **settings)
        yield Request(f"{kind}: {number}", [number // 3 + 2] * (number // 3 * 5 + 1), wanted, None, block_hasher=hasher)


def made_up_step(scheduler, scheduled, random):
    if not (names := sorted(scheduled.num_scheduled_tokens)):
        return ModelRunnerOutput([], {}, [])
    ids = np.array([[random.randrange(1, 80), 99] for _ in names])
    scores = np.array([[-random.random(), -9] for _ in names], np.float32)
    sampled = [
        [] if scheduler.requests[name].is_prefill_chunk else [int(ids[row, 0])] for row, name in enumerate(names)
    ]
    rows = {name: row for row, name in enumerate(names)}
    return ModelRunnerOutput(names, rows, sampled, logprobs=LogprobsLists(ids, scores, ids[:, 0] + 1))


def serve(kind, config, **options):
    specs = [FullAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=8, dtype=torch.float16)]
    if not config.cache_config.enable_prefix_caching:
        specs.insert(0, MambaSpec(block_size=256, shapes=((256,),), dtypes=(torch.float16,)))
    groups = [KVCacheGroupSpec([f"layer {number}"], spec) for number, spec in enumerate(specs)]
    cache, grammars = KVCacheConfig(BLOCKS, [], groups), StructuredOutputManager(config)
    options["block_size"] = specs[0].block_size
    scheduler = kind(vllm_config=config, kv_cache_config=cache, structured_output_manager=grammars, **options)
    for request in requests():
        scheduler.add_request(request)
    seen = SimpleNamespace(scheduler=scheduler, steps=[], outputs=defaultdict(list), preempted=0)
    in_flight, random = [], Random(1)
    while scheduler.has_requests() or in_flight:
        if len(seen.steps) == 30:
            seen.aborted = next(request.request_id for request in scheduler.running if "whole" in request.request_id)
            scheduler.finish_requests(seen.aborted, RequestStatus.FINISHED_ABORTED)
        scheduled = scheduler.schedule()
        admitted = [(new.req_id, new.block_ids, new.num_computed_tokens) for new in scheduled.scheduled_new_reqs]
        seen.steps.append((scheduled.num_scheduled_tokens, admitted, scheduled.scheduled_cached_reqs.new_block_ids))
        seen.preempted += len(scheduled.preempted_req_ids)
        in_flight.append((scheduled, made_up_step(scheduler, scheduled, random)))
        while len(in_flight) > (config.scheduler_config.async_scheduling and scheduler.has_requests()):
            for batch in scheduler.update_from_output(*in_flight.pop(0)).values():
                for output in batch.outputs:
                    seen.outputs[output.request_id].append(output)
    return seen


def response(name, outputs):
    """What the server reads of a request's outputs."""
    width, scored = 1 + ("alternatives" in name), [output.new_logprobs for output in outputs if output.new_logprobs]
    rows = [
        (ids[:width].tolist(), scores[:width].tolist(), int(rank))
        for logprobs in scored
        for ids, scores, rank in zip(*logprobs[:3], strict=True)
    ]
    ending = outputs[-1].finish_reason, outputs[-1].stop_reason
    return [token for output in outputs for token in output.new_token_ids], rows, ending


@pytest.mark.parametrize("is_hybrid", [False, True])
def test_it_schedules_and_responds_as_vllms_own_in_fewer_outputs(config, is_hybrid):
    config.cache_config.enable_prefix_caching = not is_hybrid
    theirs, ours = serve(config.scheduler_config.get_scheduler_cls(), config), serve(make_scheduler, config)
    assert ours.steps == theirs.steps and ours.preempted > 0
    assert "allocate_slots" in vars(ours.scheduler.kv_cache_manager)
    assert any(outputs[-1].stop_reason == STOP for outputs in theirs.outputs.values())
    for name in theirs.outputs.keys() - {theirs.aborted}:
        assert response(name, ours.outputs[name]) == response(name, theirs.outputs[name])
        max_outputs = 2 if name.startswith("whole") else 90
        assert len(ours.outputs[name]) == min(len(theirs.outputs[name]), max_outputs)
    assert not ours.scheduler._buffers and not ours.scheduler._scored


def test_nothing_is_held_while_vllm_keeps_statistics(config):
    outputs = serve(make_scheduler, config, log_stats=True).outputs
    assert {len(output.new_token_ids) for each in outputs.values() for output in each} == {1}
