import torch
from safetensors.torch import load_file

import tensorkeep as tk
from tensorkeep.state.kinds.exposed import Exposed
from tests.training import assert_same, frozen, make_state


def test_the_first_files_hold_just_the_exposed_tensors_under_their_keys_and_share_them_with_the_state(root):
    state = make_state()
    first, second, *_ = (parameter.detach() for parameter in state["model"].parameters())
    files = {
        "one": {"w": first, "flag": torch.tensor(True), "none": torch.ones(0)},
        "two": {"b": second, "again": first},
    }

    tk.save(state | {"files": Exposed(files)}, root, compress=True)

    for number, tensors in enumerate(files.values()):
        assert_same(load_file(next(root.glob(f"*-0-{number}.safetensors"))), tensors)
    loaded = tk.load(root)
    assert_same(loaded["files"], files)
    assert_same(loaded["model"], frozen(state)["model"])
    assert loaded["files"]["one"]["w"].data_ptr() == next(iter(loaded["model"].values())).data_ptr()
