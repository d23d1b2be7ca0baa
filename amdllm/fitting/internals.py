"""Every use of a private name of Ray Train. tests/fitting/test_internals.py fails when one changes."""

from typing import Any

from ray.train.torch import TorchTrainer

IS_V2 = ".v2." in TorchTrainer.__module__


class LeavingNothing(TorchTrainer):
    """V2 starts a detached actor to free its placement group, which the end of the job does anyway.

    That actor watches the job through the dashboard. On a cluster without one, it would stay for ever.
    """

    def _create_default_callbacks(self) -> list[Any]:
        callbacks = super()._create_default_callbacks()
        return [callback for callback in callbacks if type(callback).__name__ != "PlacementGroupCleanerCallback"]
