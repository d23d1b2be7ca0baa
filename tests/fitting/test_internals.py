import inspect

from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

from amdllm.fitting.internals import IS_V2, LeavingNothing


def test_v2_starts_a_detached_cleaner_and_ours_does_not():
    def kinds(trainer):
        return {type(callback) for callback in trainer(lambda: None)._create_default_callbacks()}

    assert IS_V2 and kinds(TorchTrainer) - kinds(LeavingNothing) == {PlacementGroupCleanerCallback}
    assert 'lifetime="detached"' in inspect.getsource(PlacementGroupCleanerCallback)
