"""Run several decode steps for one decision of the scheduler, whose Python otherwise keeps the GPU waiting.

The scheduler reserves their tokens as if they were one long draft, so that it allocates their KV blocks and afterwards
takes back what was not generated. The worker may therefore run any number of steps that fits. A response that ends
midway goes on to the last step, and the scheduler drops the rest.
"""

from copy import copy
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import LogprobsTensors, ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.input_batch import InputBatch, combine_sampled_and_draft_tokens, prepare_pos_seq_lens
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from amdllm.patches.vllm_decoding import FORWARD_STATE
from amdllm.rl.fast.decoding.routing import RoutesOfSteps
from amdllm.rl.fast.decoding.sampler import FusedSampler


def first_step_of(scheduled: Any, max_drafts: int) -> tuple[Any, int]:
    """The first step, as vLLM's runner takes it, and the number of steps that every request has room for.

    amdllm's scheduler gives the length of this step's drafts in `num_spec_tokens_to_schedule`.
    """
    length, reserved = scheduled.num_spec_tokens_to_schedule, scheduled.scheduled_spec_decode_tokens
    step = copy(scheduled)
    step.num_spec_tokens_to_schedule = max_drafts  # So that the next step may have any length.
    if not reserved:
        return step, 1
    step.scheduled_spec_decode_tokens = {name: tokens[:length] for name, tokens in reserved.items()} if length else {}
    step.num_scheduled_tokens = {
        name: count - max(len(reserved.get(name, ())) - length, 0)
        for name, count in scheduled.num_scheduled_tokens.items()
    }
    step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())
    all_decode = len(reserved) == len(step.num_scheduled_tokens)
    return step, max((min(map(len, reserved.values())) + 1) // (length + 1), 1) if all_decode else 1


class MultiStep:
    def __init__(self, runner: Any, sampler: FusedSampler) -> None:
        self._runner, self._sampler = runner, sampler

    @staticmethod
    def supports(runner: Any) -> bool:
        """Whether a decode step needs nothing of the host but what `_forward` does."""
        config = runner.vllm_config
        has_more = runner.uses_inputs_embeds or config.lora_config or config.kv_transfer_config
        if has_more or config.parallel_config.enable_eplb:
            return False
        specs = {type(group.kv_cache_spec) for group in runner.kv_cache_config.kv_cache_groups}
        return specs == {FullAttentionSpec}  # A sliding window's blocks would be freed too early.

    @torch.inference_mode()
    def run(self, steps: int) -> AsyncOutput | None:
        """Go on from the first step's forward pass. None leaves that one step to vLLM."""
        runner, state = self._runner, FORWARD_STATE.get(self._runner)
        batch, hidden_states = state.input_batch, state.hidden_states
        queries = batch.num_tokens // batch.num_reqs
        graph = runner.cudagraph_manager.dispatch(batch.num_reqs, batch.num_tokens, queries, 0, queries)
        if batch.has_prefill or graph.cg_mode == CUDAGraphMode.PIECEWISE or not self._sampler.covers(batch):
            return None
        FORWARD_STATE.set(None, runner)
        outputs, routes = [], runner.aux_output_connector and RoutesOfSteps(runner.aux_output_connector, batch)
        for step in range(1, steps + 1):
            if routes:
                routes.keep_last_pass()
            output = self._sampler(runner.model.compute_logits(hidden_states[: batch.num_tokens]), batch)
            outputs.append(output)
            counts = output.num_sampled, output.num_rejected
            runner.postprocess_sampled(batch.idx_mapping, output.sampled_token_ids, *counts, batch.query_start_loc)
            if runner.speculator:
                count = runner.num_speculative_steps if queries > 1 or step == steps else 0
                drafts = runner.speculator.propose(
                    batch, *[None] * 4, *counts, *[None] * 4, num_speculative_tokens=count
                )
                if count:
                    runner.req_states.draft_tokens[batch.idx_mapping] = drafts
            if step < steps:
                hidden_states = self._forward(batch, graph, state.slot_mappings_by_layer, queries)
        return _JoinedOutput(runner, batch, outputs, queries, routes)

    def _forward(self, batch: InputBatch, graph: Any, slots_by_layer: dict[str, Tensor], queries: int) -> Tensor:
        """Write the next step's inputs over the last one's, and run the model."""
        runner, states, buffers = self._runner, self._runner.req_states, self._runner.input_buffers
        slots, starts, tokens = batch.idx_mapping, batch.query_start_loc, batch.num_tokens_after_padding
        prepare_pos_seq_lens(slots, starts, states.num_computed_tokens.gpu, buffers.positions, buffers.seq_lens)
        combine_sampled_and_draft_tokens(
            buffers.input_ids, slots, states.last_sampled_tokens, starts, batch.seq_lens, states.prefill_len.gpu,
            states.draft_tokens, batch.cu_num_logits, batch.num_tokens,
        )  # fmt: skip
        batch.seq_lens_cpu_upper_bound.numpy()[: batch.num_reqs] += queries
        tables = tuple(table[: batch.num_reqs_after_padding] for table in runner.block_tables.input_block_tables)
        cache_slots = runner.block_tables.compute_slot_mappings(slots, starts, batch.positions, tokens)
        metadata = runner.model_state.prepare_attn(
            batch, graph.cg_mode, tables, cache_slots, runner.attn_groups, runner.kv_cache_config
        )
        more_inputs = runner.model_state.prepare_inputs(batch, states)
        if graph.cg_mode == CUDAGraphMode.FULL:
            return runner.cudagraph_manager.run_fullgraph(graph)
        inputs = {"input_ids": batch.input_ids, "positions": batch.positions, **more_inputs}
        with set_forward_context(
            metadata, runner.vllm_config, tokens, slot_mapping=slots_by_layer, is_padding=batch.is_padding
        ):
            return runner.model(**inputs, inputs_embeds=None, intermediate_tensors=None)


class _JoinedOutput(AsyncOutput):
    """The steps' tokens as those of one step. The scheduler also gets each step's counts, as `tokens_by_step`."""

    def __init__(
        self, runner: Any, batch: InputBatch, outputs: list[SamplerOutput], queries: int, routes: RoutesOfSteps | None
    ) -> None:
        requests, width = batch.num_reqs, len(outputs) * queries
        counts = torch.stack([output.num_sampled for output in outputs], dim=1)
        is_unused = torch.arange(queries, device=counts.device) >= counts[:, :, None]
        order = is_unused.flatten(1).byte().argsort(dim=1, stable=True)
        ids, log_probs = (
            torch.cat([output.logprobs_tensors[field].view(requests, queries) for output in outputs], 1).gather(
                1, order
            )
            for field in (0, 1)
        )
        ranks = torch.zeros(requests * width, dtype=torch.int32, device="cpu")
        scores = LogprobsTensors(ids.view(-1, 1), log_probs.view(-1, 1), ranks, [*range(0, len(ranks) + 1, width)])
        totals, self._counts = counts.sum(dim=1), counts.to("cpu", non_blocking=True)
        rows = {name: row for row, name in enumerate(batch.req_ids)}
        output = ModelRunnerOutput(batch.req_ids, rows, None, prompt_logprobs_dict={}, prompt_token_id_logprobs_dict={})
        joined = SamplerOutput(ids, scores, None, totals, width - totals)
        pending_routes = routes.joined(order) if routes else None
        super().__init__(output, joined, totals, runner.main_stream, runner.output_copy_stream, False, pending_routes)

    def get_output(self) -> ModelRunnerOutput:
        output = super().get_output()
        output.tokens_by_step = self._counts.tolist()
        return output
