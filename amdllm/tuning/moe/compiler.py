"""Compile vLLM's fused-MoE kernel on a CPU, by running vLLM's own code with its other kernels left out."""

from amdllm.patches.vllm import skipping_native_kernels
from amdllm.tuned_files.moe.files import Config
from amdllm.tuned_files.moe.shape import MoeShape
from amdllm.tuning.batches import random_batch
from amdllm.tuning.compiler import META, AheadCompiler
from amdllm.tuning.moe.layer import Layer


class MoeCompiler(AheadCompiler):
    kernel_prefix = "fused_moe_kernel"

    def __init__(self, shape: MoeShape) -> None:
        self._layer = Layer(shape, META)

    def launch(self, tokens: int, config: Config) -> None:
        batch = random_batch(self._layer.shape, tokens, "uniform", META)
        with skipping_native_kernels():
            self._layer.run(batch, config)
