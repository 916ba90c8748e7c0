"""FP8 scales in a layer's extra state, in the forms that Transformer Engine has given them."""

import io

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.format import typed
from tests.state.nets import lists
from tests.training import assert_same

FORMS = {
    "tensor": (lambda data: torch.tensor(list(data), dtype=torch.uint8), lambda state: bytes(state.tolist())),
    "file": (lambda data: io.BytesIO(data) if data else None, lambda state: state.read() if state else b""),
}


class Layer(nn.Linear):
    def __init__(self, form, scales=b""):
        super().__init__(4, 4)
        self.scales, (self.pack, self.unpack) = scales, FORMS[form]

    def get_extra_state(self):
        return self.pack(self.scales)

    def set_extra_state(self, state):
        self.scales = self.unpack(state)


def come_back(root, form):
    for stored, live in [(b"long scales", b""), (b"long scales", b"short"), (b"", b"short")]:
        tk.save({"model": Layer(form, stored)}, root)
        assert lists(tk.restore({"model": (layer := Layer(form, live))}, root)) == {}
        assert layer.scales == stored


def test_a_tensor_of_any_length_comes_back(root):
    come_back(root, "tensor")


def test_a_file_comes_back_once_its_class_is_registered_as_advised(root, monkeypatch):
    monkeypatch.setattr(typed, "registered", {})
    monkeypatch.setattr(typed, "_by_name", {})
    with pytest.raises(tk.UnsupportedError, match=r"(?s)model/_extra_state.*BytesIO.*register_type"):
        tk.save({"model": Layer("file", b"scales")}, root)
    tk.register_type(io.BytesIO, io.BytesIO.getvalue, io.BytesIO)
    come_back(root, "file")


def test_a_plain_layer_takes_the_weights_with_the_advised_skip(root):
    tk.save({"model": (old := Layer("tensor", b"scales"))}, root)
    state = {"model": nn.Linear(4, 4)}
    with pytest.raises(tk.MismatchError, match='Pass skip="model/_extra_state"'):
        tk.restore(state, root)
    tk.restore(state, root, skip="model/_extra_state")
    assert_same(list(state["model"].parameters()), list(old.parameters()))
