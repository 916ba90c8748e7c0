import copy
import math

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.format import notes
from tensorkeep.state import survey

TRAINED = ["1.running_mean", "1.running_var", "1.num_batches_tracked", "3.weight", "3.bias"]


def build(base=0, head=0):
    torch.manual_seed(base)
    net = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Linear(64, 64)).requires_grad_(False)
    torch.manual_seed(head)
    return net.append(nn.Linear(64, 2))


def train(net, optimizer, steps=2):
    for step in range(steps):
        net(torch.randn(4, 8, generator=torch.Generator().manual_seed(step))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def assert_same(net, other):
    torch.testing.assert_close(net.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("wrap", [tk.Trainable, lambda net: net])
def test_run_goes_on_bit_for_bit_without_its_frozen_parameters(root, wrap):
    net, other = build(), build(head=1)
    optimizer, fresh = torch.optim.AdamW(net.parameters()), torch.optim.AdamW(other.parameters())
    train(net, optimizer)
    tk.save({"model": tk.Trainable(net), "optimizer": optimizer}, root)
    assert list(tk.load(root)["model"]) == TRAINED

    restored = tk.restore({"model": wrap(other), "optimizer": fresh}, root)
    assert not restored.inexact
    assert not restored.missing
    train(net, optimizer)
    train(other, fresh)
    assert_same(net, other)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("wrap", [tk.Trainable, lambda net: net])
def test_another_base_is_refused_until_it_is_skipped(root, wrap, strict):
    net, other = build(), build(base=1, head=1)
    tk.save({"model": tk.Trainable(net)}, root)
    with pytest.raises(tk.MismatchError, match=r"(?s)not the one.*0\.weight.*skip=.model/frozen_base"):
        tk.restore({"model": wrap(other)}, root, strict=strict)
    assert_same(other, build(base=1, head=1))

    tk.restore({"model": wrap(other)}, root, skip="model/frozen_base")
    assert_same(other, build(base=1))


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net[2].weight[-1].add_(1e-3),
        lambda net: net.__setitem__(2, nn.Identity()),
        lambda net: net[2].register_parameter("more", nn.Parameter(torch.ones(1), requires_grad=False)),
        lambda net: net.__setitem__(0, nn.Linear(9, 64).requires_grad_(False)),
    ],
)
def test_base_with_another_last_row_layer_or_shape_is_refused(root, change):
    tk.save({"model": tk.Trainable(net := build())}, root)
    change(net)
    with pytest.raises(tk.MismatchError, match="frozen_base"):
        tk.restore({"model": tk.Trainable(net)}, root)


def test_base_in_another_precision_is_inexact(root):
    tk.save({"model": tk.Trainable(net := build())}, root)
    net[2].bfloat16()
    with pytest.warns(tk.CheckpointWarning, match="was float32 at the save and is bfloat16"):
        assert list(tk.restore({"model": tk.Trainable(net)}, root).inexact) == ["model/frozen_base"]


def test_fingerprint_follows_rename_and_only(root):
    tk.save({"model": tk.Trainable(nn.ModuleDict({"net": build()}))}, root)
    options = {"rename": {"model/net.": "student/"}, "only": "student/3.*"}
    tk.restore({"student": (other := build(head=1))}, root, **options)
    assert_same(other, build())
    with pytest.raises(tk.MismatchError, match="student/frozen_base"):
        tk.restore({"student": build(base=1)}, root, **options)


def test_whole_checkpoint_gives_what_is_trained_and_tells_of_another_base(root):
    tk.save({"model": build()}, root)
    restored = tk.restore({"model": tk.Trainable(same := build(head=1))}, root)
    assert_same(same, build())
    assert "model/0.weight" in restored.skipped

    with pytest.warns(tk.CheckpointWarning, match="restore the module itself"):
        tk.restore({"model": tk.Trainable(other := build(base=1, head=1))}, root)
    assert_same(other, build(base=1))


def test_parameter_that_was_trained_and_then_frozen_stays_in(tmp_path):
    net = build()
    net[2].requires_grad_(True)
    train(net, optimizer := torch.optim.AdamW(net.parameters()))
    net[2].requires_grad_(False)
    tk.save({"model": tk.Trainable(net), "optimizer": optimizer}, tmp_path / "first")
    tk.save({"model": tk.Trainable(net)}, tmp_path / "second")
    tk.restore({"model": tk.Trainable(other := build())}, tmp_path / "second")
    tk.save({"model": tk.Trainable(other)}, tmp_path / "third")
    tk.restore({"model": tk.Trainable(last := build())}, tmp_path / "third")
    assert_same(last, net)


def test_frozen_parameter_that_moves_is_warned_of(root):
    tk.save({"model": tk.Trainable(net := build())}, root)
    net[2].weight.data.mul_(0.99)
    with pytest.warns(tk.CheckpointWarning, match=r"changed since the last save.*: 2\.weight\. If"):
        tk.save({"model": tk.Trainable(net)}, root)


def test_tied_frozen_weight_is_left_out_under_each_name_inside_wrappers(root):
    net = build()
    net.insert(3, copy.copy(net[2]))
    tk.save({"nets": [tk.PerRank(tk.Trainable(torch.compile(net, backend="eager")))]}, root)
    assert [name for name in tk.load(root)["nets"][0] if "weight" in name] == ["4.weight"]


def test_diverged_adapter_is_passed_over(root):
    net = build()
    with tk.Checkpointer(root, {"model": tk.Trainable(net)}) as ckpt:
        ckpt.save(1).result()
        net[3].weight.data[0, 0] = math.nan
        with pytest.warns(tk.CheckpointWarning, match="NaN"):
            ckpt.save(2).result()
    with pytest.warns(tk.CheckpointWarning, match="NaN"):
        assert tk.restore({"model": tk.Trainable(net)}, root).step == 1
    assert_same(net, build())


def test_staging_is_sized_for_what_is_stored():
    net = build()
    assert survey.footprint({"model": tk.Trainable(net)}, 1)[0] == sum(net.state_dict()[n].nbytes for n in TRAINED)


def test_sample_has_the_last_element_and_at_most_sixteen():
    for count in [*range(1, 100), 768 * 768, 2**40]:
        at = notes.positions(count)
        assert (len(at), at[-1]) == (min(count, 16), count - 1)


def test_only_a_module_can_be_trainable():
    with pytest.raises(TypeError, match="not a generator"):
        tk.Trainable(build().parameters())
