"""A back end that looks its timings up in a recording."""

from functools import partial

from amdllm.tuned.defaults import default_config
from amdllm.tuned.names import vllm_name
from amdllm.tuned.recording import Recording
from amdllm.tuned.tables import LADDER, Config
from amdllm.tuning.trials import Backend, Briefing, Failure, Rounds, Stack, key_of


def replay_backend(recording: Recording) -> Backend:
    space = list({key_of(config): config for config, _ in recording.rows}.values())
    return Backend(partial(ReplayBench, recording), None, lambda _: space)


class ReplayBench:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._timings = {key_of(config): timings for config, timings in recording.rows}
        versions = recording.versions
        self.stack = Stack(
            recording.device, "replay", recording.digest, 0, 0, 0,
            versions.get("triton", ""), "", versions.get("vllm", ""), versions.get("torch", ""),
        )  # fmt: skip

    def brief(self, batch_sizes: tuple[int, ...]) -> Briefing:
        recording = self._recording
        baselines = {tokens: self._baseline(tokens) for tokens in sorted({*LADDER, *recording.default_us})}
        floor_us = {tokens: us for tokens, us in recording.floor_us.items() if us}
        file = vllm_name(recording.shape, recording.device)
        return Briefing(self.stack, file, None, baselines, False, recording.neighbours, floor_us)

    def time(self, tokens: int, config: Config) -> float | Failure:
        if config == self._baseline(tokens):
            return self._recording.default_us[tokens]
        return self._timings[key_of(config)].get(tokens) or Failure("error", "the recording has no time for it")

    def duel(self, tokens: int, challenger: Config, baseline: Config) -> Rounds | Failure:
        us, baseline_us = self.time(tokens, challenger), self._recording.default_us[tokens]
        return us if isinstance(us, Failure) else Rounds([baseline_us], [baseline_us], [us])

    def _baseline(self, tokens: int) -> Config:
        recording = self._recording
        on_rocm = any(mark in recording.device.upper() for mark in ("AMD", "INSTINCT", "MI3"))
        return recording.defaults.get(tokens) or default_config(recording.shape, tokens, on_rocm)
