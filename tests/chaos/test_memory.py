from contextlib import suppress

import psutil
import pytest

from tests.support.living import living

pytestmark = pytest.mark.chaos


def private_mib(processes):
    """Mapped files are left out, since their count moves with other jobs. Each fork counts what it inherited."""
    sizes = {}
    for process in processes:
        with suppress(psutil.Error):
            memory = process.memory_info()
            sizes[f"{process.name()} {process.pid}"] = (memory.rss - memory.shared) >> 20
    return sizes


def test_memory_stays_flat_over_300_steps(tmp_path, record_property):
    sizes = {}
    with living(tmp_path / "run", tmp_path, "+recipe=grpo_tiny", "trainer.total_training_steps=305") as run:
        for step in range(1, 301):
            run.until(lambda: f"step {step}/" in run.shown, every_s=0.5)  # noqa: B023
            if step % 50 == 0:
                sizes[step] = private_mib(run.watch.processes())
        run.end(0)
    totals = {step: sum(by_process.values()) for step, by_process in sizes.items()}
    record_property("private_mib", totals)
    growth = {name: size - sizes[50].get(name, 0) for name, size in sizes[300].items()}
    assert totals[300] < 1.03 * totals[50], f"MiB grown: {growth}"
