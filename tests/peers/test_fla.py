"""flash-linear-attention's delta rule, as amdllm calls it: in Triton's interpreter, and compiled for Instinct GPUs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from triton.runtime.autotuner import Autotuner

from amdllm.kernels.gated_delta import library_rule, reference_rule
from tests.kernels.test_compile_for_amd import LDS_BYTES
from tests.support.commands import SHELL

fla = pytest.importorskip("fla")


class LoopIndex(int):
    """The interpreter's loops count in Python's integers, which the library casts."""

    def to(self, _):
        return self


def test_outputs_states_and_gradients_equal_the_rules_definition(monkeypatch):
    monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [0.0])  # Timing needs a GPU.
    monkeypatch.setattr(Autotuner, "check_disk_cache", lambda *arguments: arguments[-1]())
    monkeypatch.setattr(
        "fla.ops.common.chunk_delta_h.range", lambda *bounds: map(LoopIndex, range(*bounds)), raising=False
    )
    torch.manual_seed(0)
    lengths, heads, width = (70, 9, 30), 2, 16
    given = [*torch.randn(3, sum(lengths), heads, width), -torch.rand(sum(lengths), heads) / 8]
    given += [torch.rand(sum(lengths), heads), torch.randn(len(lengths), heads, width, width)]

    def results(rule):
        *inputs, initial = leaves = [each.clone().requires_grad_() for each in given]
        output, final = rule(inputs, lengths, initial)
        return output, final, *torch.autograd.grad(output.sin().sum() + final.sin().sum(), leaves)

    torch.testing.assert_close(results(library_rule), results(reference_rule), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("architecture", "limit"), LDS_BYTES.items())
def test_every_kernel_that_it_launches_compiles_within_lds(architecture, limit):
    argv = [sys.executable, Path(__file__).with_name("compile_fla_for_amd.py"), architecture, str(limit)]
    lds_bytes = json.loads(subprocess.check_output(argv, env=SHELL | {"PYTHONPATH": str(Path(fla.__path__[0]).parent)}))
    assert any("bwd" in name for name in lds_bytes) and max(lds_bytes.values()) <= limit
