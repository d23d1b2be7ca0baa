from types import SimpleNamespace

import pytest

from benchmarks.step import pace


def test_a_lap_is_the_median_of_the_loops_that_were_due_since_the_last(monkeypatch):
    readings = iter([0, 0.001, 0, 0.002, 0, 0.050])
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, perf_counter=lambda: next(readings))
    monkeypatch.setattr(pace, "time", clock)
    gauge = pace.Pace()
    for now in (0, 0.01, 1, 1.01, 2):
        clock.now = now
        gauge.sample()
    assert (gauge.lap(), gauge.lap()) == (pytest.approx(2), None)
