from contextlib import suppress

import psutil
import pytest

from tests.support.living import living

pytestmark = pytest.mark.chaos

JOB = """
    +recipe=grpo_tiny trainer.total_training_steps=305
    data.train_batch_size=4 actor_rollout_ref.actor.ppo_mini_batch_size=2
"""


def private_mib(processes):
    """Shared pages are left out, since their count moves with whatever else runs on the machine."""
    sizes = {}
    for process in processes:
        with suppress(psutil.Error):
            memory = process.memory_info()
            sizes[f"{process.name()} {process.pid}"] = (memory.rss - memory.shared) >> 20
    return sizes


def test_memory_stays_flat_over_300_steps(tmp_path, record_property):
    sizes = {}
    with living(tmp_path / "run", tmp_path, *JOB.split()) as run:
        for step in range(1, 301):
            run.until(lambda: f"step {step}/" in run.shown, every_s=0.5)  # noqa: B023
            if step % 50 == 0:
                sizes[step] = private_mib(run.watch.processes())
        run.end(0)
    totals = {step: sum(by_process.values()) for step, by_process in sizes.items()}
    record_property("private_mib", totals)
    assert totals[300] < 1.03 * totals[50], sizes
