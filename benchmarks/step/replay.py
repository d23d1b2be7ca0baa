"""Makes vLLM sample the tokens in a request's `extra_args["replay"]`. It needs the V2 model runner of vLLM 0.32.

Every row of logits is raised at its position's token, so a draft is accepted exactly where it equals the recorded text.
"""

import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext, LogitsProcessor, LogitsProcRequestState

FORCED_LOGIT = 1e4


class Replay(LogitsProcessor):
    def __init__(self, vllm_config: object, req_states: LogitsProcRequestState) -> None:
        self.prompt_lengths = req_states.prompt_len
        # The token that follows each position of each request slot.
        self.following = torch.zeros(req_states.all_token_ids.gpu.shape, dtype=torch.int64, device=req_states.device)

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        if not (tokens := (sampling_params.extra_args or {}).get("replay")):
            return False
        first = int(self.prompt_lengths.np[req_idx]) - 1
        self.following[req_idx, first : first + len(tokens)].copy_(torch.tensor(tokens), non_blocking=True)
        return True

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        positions = ctx.pos.clamp(max=self.following.shape[1] - 1)  # A draft may pass the model's length.
        return logits.scatter_(1, self.following[ctx.expanded_idx_mapping, positions][:, None], FORCED_LOGIT)
