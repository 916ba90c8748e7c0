"""Frozen weights cross the bus once, and a write through `.data` is still seen."""

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.devices import digests
from tests.gpu.device import DEVICE, build, busy, counted, lag, simulated, train
from tests.training import assert_same, flip

SIZE = 6 << 20


def adapted():
    state = train(build())
    state["base"] = nn.ParameterList([torch.randn(SIZE // 4, device=DEVICE)]).requires_grad_(False)
    return state


def crosses(ckpt, state, step):
    """Whether this save copies the frozen weights."""
    train(state)
    with counted() as counts:
        ckpt.save(step).result()
    return counts["d2h_bytes"] > SIZE


@simulated
@pytest.mark.parametrize("options", [{}, {"staging_limit": 1 << 20}, {"compress": True}], ids=str)
def test_frozen_weights_are_copied_only_after_a_change(options, root):
    state = adapted()
    with tk.Checkpointer(root, state, **options) as ckpt:
        found = [crosses(ckpt, state, step) for step in range(3)]
        assert found == [True, "compress" in options, False]
        state["base"][0].data[-1:] += 1
        found = [crosses(ckpt, state, step) for step in range(3, 6)]
        assert (found[0], found[-1]) == (True, False)
    assert_same(tk.load(root)["base"]["0"], state["base"][0].data)


@pytest.mark.parametrize("limit", [None, 1 << 20])
def test_writes_through_data_before_and_after_a_save_leave_it_exact(limit, root):
    state = adapted()
    weight = state["base"][0].data
    with tk.Checkpointer(root, state, staging_limit=limit) as ckpt:
        for step in (1, 2):
            ckpt.save(step).result()
        lag(0.5)
        weight[1::2][:2].neg_()
        saved = weight.clone()
        ckpt.save(3)
        weight.zero_()
    assert_same(tk.load(root)["base"]["0"], saved)


def test_frozen_weights_are_written_again_once_their_file_is_damaged(root):
    state = adapted()
    with tk.Checkpointer(root, state) as ckpt:
        ckpt.save(1).result()
        flip(max(root.rglob("*.safetensors"), key=lambda file: file.stat().st_size))
        ckpt.save(2)
    restored = tk.restore(other := adapted(), root)
    assert restored.step == 2
    assert_same(other["base"][0].data, state["base"][0].data)


def test_no_save_waits_for_weights_that_take_no_gradient_but_always_change(root):
    state = adapted()
    with tk.Checkpointer(root, state) as ckpt:
        for step in (1, 2):
            state["base"][0].data.mul_(0.9)
            ckpt.save(step).result()
        with busy():
            state["base"][0].data.mul_(0.9)
            ckpt.save(3)
    assert_same(tk.load(root)["base"]["0"], state["base"][0].data)


@pytest.mark.parametrize("size", [3, 1001, 4 * 70_000, 4 * (5 << 20) + 4])
def test_a_digest_notices_any_bit_and_any_order(size):
    data = torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    variants = [data, data.roll(4 if size > 4 else 1)]
    for at in (0, size // 2, size - 1):
        variants.append(data.clone())
        variants[-1][at] ^= 0x80
    *found, again = digests.begin([[variant.to(DEVICE)] for variant in (*variants, data)])()
    assert len(set(found)) == len(variants) and again == found[0]
