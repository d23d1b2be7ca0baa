import math
from itertools import accumulate
from random import Random

import pytest
import torch

from amdllm.kernels.paged_attention import (
    PagedBatch,
    Schedule,
    default_tile,
    paged_attention,
    reference_paged_attention,
)

pytestmark = pytest.mark.integration
PAGE, HEADS, KV_HEADS = 16, 6, 2
SMALL = default_tile(64, 4)._replace(programs=32, min_span=64)


def batch_of(requests, device, padding=0):
    """A request is its length, its queries, and the names and token counts of the prefixes that it begins with."""
    pages, rows = {}, []
    for number, (length, _, *prefixes) in enumerate(requests):
        owners = [tuple(prefixes[: n + 1]) for n, (_, tokens) in enumerate(prefixes) for _ in range(tokens // PAGE)]
        owners += [number] * (math.ceil(length / PAGE) - len(owners))
        rows.append([pages.setdefault(page, len(pages) + 1) for page in enumerate(owners)])
    width = max(map(len, rows)) + 1
    starts = [0, *accumulate(request[1] for request in requests)]
    fields = starts, [request[0] for request in requests], [row + [0] * (width - len(row)) for row in rows]
    tensors = (torch.tensor(field, dtype=torch.int32, device=device) for field in fields)
    return PagedBatch(*tensors, starts[-1] + padding, max(request[1] for request in requests))


def inputs_of(batch, head_size, dtype, heads=HEADS):
    """Keys and values alternate in one tensor, and the slots that hold no token hold NaN."""
    torch.manual_seed(0)
    with batch.table.device:
        cache = torch.full((int(batch.table.max()) + 1, 2, PAGE, KV_HEADS, head_size), torch.nan, dtype=dtype)
        for pages, length in zip(batch.table, batch.lengths.tolist(), strict=True):
            at = torch.arange(length)
            cache[pages[at // PAGE], :, at % PAGE] = torch.randn(length, 2, KV_HEADS, head_size, dtype=dtype)
        projected = torch.randn(batch.tokens, heads + 2 * KV_HEADS, head_size, dtype=dtype)
    return projected[:, :heads], *cache.unbind(1)


def as_on_rocm(keys, values):
    """In a page of `ROCM_ATTN`, a head's keys alternate every 16 bytes, and its values at every number."""
    split = keys.unflatten(3, (-1, 16 // keys.itemsize)).permute(0, 2, 3, 1, 4).contiguous()
    return split.permute(0, 3, 1, 2, 4), values.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


def check(batch, head_size=64, dtype=torch.float32, window=None, tile=SMALL, heads=HEADS, layout=lambda *cache: cache):
    inputs, scale = inputs_of(batch, head_size, dtype, heads), 2 * head_size**-0.5
    schedule = Schedule.of(batch, heads, inputs[1].shape, tile, window)
    expected = reference_paged_attention(*(each.double() for each in inputs), batch, scale, window)
    tolerance = 1e-5 if dtype == torch.float32 else 3 * torch.finfo(dtype).eps
    outputs = paged_attention(inputs[0], *layout(*inputs[1:]), schedule, scale, inputs[0].new_zeros(inputs[0].shape))
    torch.testing.assert_close(outputs.double(), expected, atol=tolerance, rtol=tolerance)
    assert schedule.slot_bounds[-1] <= schedule.slots


def span_lengths(batch, tile=SMALL):
    schedule = Schedule.of(batch, HEADS, torch.Size([int(batch.table.max()) + 1, PAGE, KV_HEADS, 64]), tile)
    records = torch.cat([spans.records for spans in schedule.launches])
    return [length for length in (records[:, 2] - records[:, 1]).tolist() if length > 0]


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_decoding_and_verifying_match_float64(head_size, device):
    batch = batch_of([(1, 1), (300, 8), (65, 3), (8, 8)], device)
    for dtype in (torch.float32, torch.float16, *[torch.bfloat16] * (device.type != "cpu")):
        check(batch, head_size, dtype, tile=default_tile(head_size, dtype.itemsize)._replace(programs=8, min_span=64))


@pytest.mark.parametrize("window", [1, 2, 100])
def test_a_sliding_window_hides_older_keys(window, device):
    check(batch_of([(400, 4, ("prompt", 320)), (330, 1, ("prompt", 320)), (50, 8)], device), window=window)


def test_the_padding_of_a_graph_changes_nothing(device):
    check(batch_of([(300, 2, ("prompt", 256)), (290, 2, ("prompt", 256)), (0, 2), (0, 0)], device, padding=3))
    check(batch_of([(300, 2, ("prompt", 256)), (290, 2, ("prompt", 256))], device, padding=3))


def test_one_request_may_have_more_spans_than_one_step_of_the_merge_takes(device):
    batch, tile = batch_of([(1300, 1)], device), SMALL._replace(programs=64, keys=32)
    assert len(span_lengths(batch, tile)) > 16
    check(batch, tile=tile)


def test_queries_that_exceed_one_tile_take_several(device):
    check(batch_of([(280, 8, ("prompt", 256)), (270, 5, ("prompt", 256))], device), heads=32)


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_shared_prefixes_matches_float64(seed, device):
    random, requests = Random(seed), []
    for _ in range(6):
        prefixes = [(random.choice("aab"), 256), (random.choice("cd"), 48)][: random.choice([0, 1, 2, 2])]
        queries = random.randint(1, 8)
        requests.append((sum(tokens for _, tokens in prefixes) + random.randint(queries, 40), queries, *prefixes))
    check(batch_of(requests, device), tile=SMALL._replace(programs=4))


def test_each_group_reads_its_prompt_once_under_a_common_system_prompt(device):
    groups = [(1024 + 100, 2, ("system", 32), (name, 992)) for _ in range(8) for name in "xyz"]
    assert sum(span_lengths(batch_of(groups, device), SMALL._replace(max_rows=64))) == 3 * 1024 + 24 * 100


@pytest.mark.parametrize(("prompt_tokens", "reads"), [(512, 1), (511, 8)])
def test_prompts_are_shared_only_if_they_are_likely_to_fill_the_gpu(prompt_tokens, reads, device):
    batch = batch_of([(512 + 20, 1, ("prompt", 512))] * 8, device)._replace(prompt_tokens=prompt_tokens)
    assert sum(span_lengths(batch)) == reads * 512 + 8 * 20


def test_a_heavy_tail_is_cut_into_even_spans(device):
    lengths = [16000, *[250] * 63]
    spans = span_lengths(batch_of([(length, 4) for length in lengths], device), default_tile(64))
    assert (sum(spans), max(spans)) == (sum(lengths), 128)


@pytest.mark.parametrize(("requests", "waves"), [(1, 1), (6, 1), (7, 2), (12, 2), (16, 3), (40, 7)])
def test_the_spans_nearly_fill_whole_waves_and_never_begin_another(requests, waves, device):
    random, wave = Random(requests), SMALL.programs // KV_HEADS
    lengths = [1500 + int(random.lognormvariate(7, 0.8)) for _ in range(requests)]
    spans = span_lengths(batch_of([(length, 1) for length in lengths], device))
    assert sum(spans) == sum(lengths) and 0.8 * waves * wave < len(spans) <= waves * wave


def test_the_cache_may_have_the_layout_of_rocms_back_end(device):
    batch = batch_of([(300, 4, ("prompt", 256)), (263, 4, ("prompt", 256)), (7, 1)], device)
    check(batch, dtype=torch.float16, layout=as_on_rocm)
    check(batch, window=20, layout=as_on_rocm)


def test_a_captured_graph_follows_new_lengths(device):
    if device.type == "cpu":
        pytest.skip("graphs need a GPU")
    batch = batch_of([(2000, 4, ("prompt", 512)), (900, 4, ("prompt", 512))], device)
    inputs = inputs_of(batch, 64, torch.float32)

    def attend():
        schedule = Schedule.of(batch, HEADS, inputs[1].shape, SMALL)
        return paged_attention(*inputs, schedule, 0.125, inputs[0].new_empty(inputs[0].shape))

    attend()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = attend()
    batch.lengths.copy_(torch.tensor([600, 40]))
    graph.replay()
    torch.testing.assert_close(output, reference_paged_attention(*inputs, batch, 0.125), atol=1e-4, rtol=1e-4)
