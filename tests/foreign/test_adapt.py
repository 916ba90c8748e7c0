"""What is decided only when the live objects are known. Each promise holds for an import too."""

from collections import OrderedDict

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import tensorkeep as tk
from tests.foreign import nets
from tests.training import assert_same, frozen
from tests.versions import needs_torch

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(params=["direct", "imported"])
def via(request, tmp_path):
    def via(path):
        if request.param == "imported":
            nets.command("import", path, tmp_path / "imported", "--force")
            return tmp_path / "imported"
        return path

    return via


@pytest.fixture
def saved(via, tmp_path):
    def saved(values):
        torch.save(values, tmp_path / "f.pt")
        return via(tmp_path / "f.pt")

    return saved


def holding(**children):
    return nn.Sequential(OrderedDict(children))


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module.module."])
def test_wrapper_prefixes_go(prefix, saved):
    weights = nets.make()["model"].state_dict()
    path = saved({prefix + name: value for name, value in weights.items()})

    tk.restore({"model": (model := nets.Net())}, path)

    assert_same(model.state_dict(), weights)
    assert list(tk.load(path)["model"]) == list(weights)


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel], ids=["bare", "wrapped"])
@pytest.mark.parametrize(
    "build",
    [
        lambda: holding(module=nn.Linear(2, 2)),
        lambda: holding(module=nn.Linear(2, 2), head=nn.Linear(2, 2)),
        lambda: holding(module=holding(a=nn.Linear(2, 2), module=holding(a=nn.Linear(2, 2)))),
    ],
)
def test_a_child_that_is_really_called_module_keeps_its_values(build, wrap, saved):
    original, model = build(), build()
    tk.restore({"model": model}, saved(wrap(original).state_dict()))
    assert_same(model.state_dict(), original.state_dict())


def test_a_dict_of_tensors_alone_restores_under_its_own_keys_or_as_a_model(saved):
    values = {"weight": torch.rand(2, 2), "bias": torch.rand(2)}
    path, plain, model = saved(values), {name: torch.zeros_like(t) for name, t in values.items()}, nn.Linear(2, 2)
    tk.restore(plain, path)
    tk.restore({"model": model, "bias": torch.zeros(2)}, path, skip="bias")
    assert_same(plain, values)
    assert_same(dict(model.state_dict()), values)


def test_a_wrapped_child_fits_a_plain_one(saved):
    inner, model = nn.Linear(2, 2), holding(net=nn.Linear(2, 2))
    tk.restore({"model": model}, saved(holding(net=nn.DataParallel(inner)).state_dict()))
    assert_same(model.net.state_dict(), inner.state_dict())


@pytest.mark.parametrize("left_out", ["out.weight", "words.weight"])
def test_a_twin_that_was_left_out_is_filled_only_where_the_model_ties_it(left_out, via, tmp_path):
    weights = nets.make()["model"].state_dict()
    save_file({name: value for name, value in weights.items() if name != left_out}, tmp_path / "w.safetensors")
    path, model = via(tmp_path / "w.safetensors"), nets.Net()

    assert not tk.restore({"net": model}, path, rename={"model": "net"}).missing
    assert_same(model.state_dict(), weights)

    model.out.weight = nn.Parameter(torch.zeros(11, 5))
    with pytest.raises(tk.MismatchError, match=f"model/{left_out} +not stored"):
        tk.restore({"model": model}, path)


def test_state_by_position_is_refused_when_the_groups_or_shapes_differ(saved):
    path = saved(frozen(nets.train(nets.make())))
    model = nets.Net()
    before = frozen({"model": model})
    for groups, why in [
        ([p for p in model.parameters() if p.requires_grad], r"groups of \[5, 3\]"),
        ([{"params": group["params"][::-1]} for group in nets.groups(model)], r"stored \[11, 5\], wanted \[5, 9\]"),
    ]:
        with pytest.raises(tk.MismatchError, match=why):
            tk.restore({"model": model, "optimizer": torch.optim.AdamW(groups)}, path)
    assert_same(frozen({"model": model}), before)


@pytest.mark.parametrize("by_name", [True, False])
def test_dcp_gives_back_the_keys_that_it_turned_into_text(by_name, via, tmp_path):
    original = nets.train(nets.make())
    values = frozen(original)
    if by_name:
        values["model"], values["optimizer"] = get_state_dict(original["model"], original["optimizer"])
    dcp.save({"app": values, "step": torch.tensor(2)}, checkpoint_id=tmp_path / "dcp")

    restored = tk.restore({"app": (state := nets.make(1))}, via(tmp_path / "dcp"))

    assert restored.step == 2
    nets.assert_goes_on_alike(state, original)


def test_named_state_follows_a_skip_and_a_child_called_module(via, tmp_path):
    original, state = (nets.setup(holding(module=nets.Net())) for _ in range(2))
    model, optimizer = get_state_dict(nets.train(original)["model"], original["optimizer"])
    dcp.save({"ema": model, "model": model, "optimizer": optimizer}, checkpoint_id=tmp_path / "dcp")
    del state["scheduler"]

    tk.restore(state, via(tmp_path / "dcp"), skip="model/module.gate")

    wanted = original["optimizer"].state_dict()["state"]
    assert_same(state["optimizer"].state_dict()["state"], {at: wanted[at] for at in wanted if at != 0})


@needs_torch("2.7", "Compressing with DCP")
def test_dcp_that_was_compressed_is_read(tmp_path):
    from torch.distributed.checkpoint._extension import ZStandard

    values = {"model": {"w": torch.rand(9, 4)}, "note": "text"}
    dcp.save(values, storage_writer=dcp.FileSystemWriter(tmp_path, _extensions=[ZStandard()]))
    assert_same(tk.load(tmp_path), values)
