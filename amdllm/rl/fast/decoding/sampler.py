"""Sample, verify drafts and take log-probabilities in one pass over the logits, in place of vLLM's two samplers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler

from amdllm.kernels.checks import check_sampling
from amdllm.kernels.choice import Chooser
from amdllm.kernels.contenders import Call, Contender
from amdllm.kernels.sampling import SampledBatch, sample_and_verify
from amdllm.patches.vllm_decoding import SAMPLE

TIMED_REQUESTS = 64


class FusedSampler:
    """vLLM's sampler still holds each request's settings, and applies the temperature, top-p and the others."""

    def __init__(self, theirs: Sampler, max_rows: int) -> None:
        self._theirs, self._max_rows = theirs, max_rows

    def covers(self, batch: InputBatch) -> bool:
        """Whether no request wants the log-probabilities of other tokens than its own."""
        return self._theirs.get_logprobs_dims(batch.idx_mapping_np) in (None, (0, 0))

    def __call__(self, logits: Tensor, batch: InputBatch) -> SamplerOutput:
        theirs, processed, states = self._theirs, logits, self._theirs.sampling_states
        if theirs.needs_logits_processing[batch.idx_mapping_np].any():
            rows = slice(len(logits)) if len(logits) == batch.num_tokens else batch.logits_indices
            processed = theirs.apply_sampling_params(
                logits, batch.expanded_idx_mapping, batch.idx_mapping, batch.idx_mapping_np, batch.positions[rows],
                batch.input_ids[rows], batch.expanded_local_pos, batch.seq_lens_cpu_upper_bound.numpy(),
            )  # fmt: skip
        requests = SampledBatch(
            batch.cu_num_logits, batch.logits_indices, batch.input_ids, batch.positions, batch.idx_mapping,
            theirs.req_states.prefill_len.gpu, states.temperature.gpu, states.seeds.gpu, self._max_rows,
        )  # fmt: skip
        sampled = sample_and_verify(
            processed, logits if theirs.logprobs_mode == "raw_logprobs" else processed, requests
        )
        ranks = torch.zeros(len(logits), dtype=torch.int32, device="cpu")  # Not computed, as verl reads no ranks.
        row_starts = batch.cu_num_logits_np.tolist() if batch.num_draft_tokens else None
        log_probs = LogprobsTensors(sampled.row_ids, sampled.row_log_probs, ranks, row_starts)
        return SamplerOutput(sampled.tokens, log_probs, None, sampled.counts, sampled.rejected)


def install_sampler(runner: Any, chooser: Chooser) -> FusedSampler | None:
    """Replace the runner's sampling, unless it must return more than tokens and their log-probabilities."""
    theirs = runner.sampler
    returns_more = theirs.compute_nans or theirs.trace_replay_state or theirs.return_sampling_mask
    if type(theirs) is not Sampler or returns_more or runner.batch_sharder or "logprobs" not in theirs.logprobs_mode:
        return None
    sizes, requests = chooser.sizes, min(TIMED_REQUESTS, runner.max_num_reqs)

    def prepare(sampler: Any) -> Call:
        for slot in range(requests):
            theirs.add_request(slot, SamplingParams(logprobs=0))
        theirs.apply_staged_writes()
        batch = InputBatch.make_dummy(requests, requests, runner.input_buffers)
        return partial(sampler, sizes.random(requests, sizes.vocabulary), batch)

    ours = FusedSampler(theirs, runner.decode_query_len)
    check = partial(check_sampling, sizes.vocabulary, sizes.dtype, sizes.device)
    contenders = [Contender("amdllm", partial(prepare, ours), check), Contender("vLLM", partial(prepare, theirs))]
    if chooser.choose("Sampling", contenders) != "amdllm":
        return None
    fall_back = SAMPLE.get(runner)

    def sample(hidden_states: Tensor, batch: InputBatch, grammar: Any) -> tuple[SamplerOutput, Tensor, Tensor]:
        if grammar is not None or not ours.covers(batch):
            return fall_back(hidden_states, batch, grammar)
        output = ours(runner.model.compute_logits(hidden_states[batch.logits_indices]), batch)
        return output, output.num_sampled, output.num_rejected

    SAMPLE.set(sample, runner)
    return ours
