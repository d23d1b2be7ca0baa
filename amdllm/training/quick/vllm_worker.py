"""verl's extension of vLLM's worker, which leaves the GPU alone until the trainer has loaded its models."""

import os
from pathlib import Path
from typing import Any

from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension

from amdllm.training.quick.hold import wait_out

HOLD_VARIABLE = "AMDLLM_GPU_HOLD"


class WaitingExtension(vLLMColocateWorkerExtension):
    def __new__(cls, **arguments: Any) -> Any:
        """vLLM sizes its KV cache by how the GPU's free memory changes, so nothing else may allocate meanwhile."""
        worker = super().__new__(cls, **arguments)
        wait_out(Path(os.environ[HOLD_VARIABLE]))
        return worker
