import pickle

import pytest
import torch
from transfer_queue.utils.zmq_utils import ZMQMessage, ZMQRequestType

from amdllm.patches.transfer_queue import SERIALIZE, around_sending
from amdllm.rl.fast.columns import MAX_MEAN_ROW_BYTES, quick_deepcopy, unbind, with_joined_rows

LENGTHS = [3, 0, 7, 1, 4, 4, 9, 2]


def sent(columns, kind=ZMQRequestType.GET_DATA_RESPONSE):
    """The columns as they arrive, and the frames that carry them."""
    with SERIALIZE.replaced(SERIALIZE.get()):
        around_sending(with_joined_rows)
        frames = ZMQMessage.create(request_type=kind, sender_id="test", body={"data": columns}).serialize()
    return ZMQMessage.deserialize(frames).body["data"], len(frames)


@pytest.mark.parametrize("kind", [ZMQRequestType.PUT_DATA, ZMQRequestType.GET_DATA_RESPONSE])
def test_short_rows_arrive_unchanged_in_one_frame(kind):
    columns = {
        "ids": [torch.randint(2**40, (length,)) for length in LENGTHS],
        "mask": [torch.rand(length) > 0.5 for length in LENGTHS],
        "strided": [torch.randn(2 * length, dtype=torch.bfloat16)[::2] for length in LENGTHS],
        "positions": [torch.randint(99, (length, 4)).T for length in LENGTHS],
        "turns": [torch.tensor(length) for length in LENGTHS],
    }
    arrived, frames = sent(columns, kind)
    torch.testing.assert_close(arrived, columns, rtol=0, atol=0)
    assert frames == 1


def test_other_columns_go_as_before():
    columns = {
        "long": [torch.ones(MAX_MEAN_ROW_BYTES)] * 8,
        "mixed": [torch.ones(2), torch.ones(2, dtype=torch.int64)] * 4,
        "empty": [torch.ones(0)] * 8,
    }
    arrived, frames = sent(columns | {"text": ["a"] * 8, "sparse": [None, *[torch.ones(1)] * 7]})
    assert arrived.pop("text") == ["a"] * 8 and arrived.pop("sparse")[0] is None and frames > 24
    torch.testing.assert_close(arrived, columns)


def test_a_stored_row_does_not_take_the_others_into_a_checkpoint():
    arrived, _ = sent({"ids": [torch.ones(1000)] * 100})
    assert len(pickle.dumps(arrived["ids"][0])) < 2 * 4000


@pytest.mark.parametrize("shape_of", [lambda n: (n,), lambda n: (n, 2, 3), lambda n: (4, n)])
def test_a_column_is_split_as_pytorch_splits_it(shape_of):
    column = torch.nested.as_nested_tensor([torch.randn(shape_of(n)) for n in LENGTHS], layout=torch.jagged)
    torch.testing.assert_close(unbind(None, column), column.unbind(), rtol=0, atol=0)


def test_pytorch_splits_a_column_with_gaps():
    column = torch.nested.nested_tensor_from_jagged(torch.arange(6), torch.tensor([0, 3, 6]), torch.tensor([1, 2]))
    assert [row.tolist() for row in unbind(torch.Tensor.unbind, column)] == [[0], [3, 4]]


@pytest.mark.parametrize("more", [{}, {"hook": lambda: 1}])
def test_a_copy_of_metadata_is_equal_and_its_own(more):
    metadata = {"shapes": [(3,), (4,)], "dtype": torch.int64} | more
    copied = quick_deepcopy(metadata)
    assert copied == metadata and copied["shapes"] is not metadata["shapes"]
