import pytest
import torch

from tensorkeep.compat import serialization


@pytest.mark.parametrize(("dtype", "is_typed"), [(torch.float32, True), (torch.uint16, False)])
def test_torch_still_pickles_a_tensor_as_the_same_call(dtype, is_typed):
    function, arguments = torch.ones(2, 3, dtype=dtype).__reduce_ex__(2)
    ours = serialization.rebuild_call(arguments[0], (2, 3), (3, 1), None if is_typed else dtype)
    assert ours == (function, arguments)


def test_a_pickled_tensors_storage_still_gives_its_bytes():
    storage = torch.tensor([1, 2], dtype=torch.int16).__reduce_ex__(2)[1][0]
    assert serialization.storage_bytes(storage) == b"\1\0\2\0"


def test_dcp_still_has_its_record_of_where_an_item_lies():
    location = serialization.dcp_location("data", 3, 5)
    assert (location.relative_path, location.offset, location.length) == ("data", 3, 5)
