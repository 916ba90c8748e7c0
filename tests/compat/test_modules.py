import pkgutil

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tensorkeep.compat import modules
from tensorkeep.state import wrappers


def test_a_module_still_has_its_tables():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("scratch", torch.zeros(1), persistent=False)

    assert modules.children(nn.Sequential(norm)) == {"0": norm}
    assert list(modules.parameters(norm)) == ["weight", "bias"]
    assert list(modules.buffers(norm)) == ["running_mean", "running_var", "num_batches_tracked", "scratch"]
    assert list(modules.persistent_buffers(norm)) == ["running_mean", "running_var", "num_batches_tracked"]
    assert modules.unset_buffers(nn.BatchNorm1d(2, track_running_stats=False))[0] == "running_mean"


def test_versions_still_travel_with_a_state_dict():
    norm, seen = nn.BatchNorm1d(2), []
    state = norm.state_dict()
    assert modules.versions(state) == {"": {"version": modules.version(norm)}}

    modules.set_versions(state, {"": {"version": 7}})
    norm.register_load_state_dict_pre_hook(lambda _module, _state, _prefix, metadata, *_: seen.append(metadata))
    norm.load_state_dict(state)

    assert seen == [{"version": 7}]


def test_extra_state_still_has_its_key():
    class Counting(nn.Module):
        def get_extra_state(self):
            return 3

    assert Counting().state_dict() == {modules.EXTRA_STATE: 3}


@pytest.mark.parametrize(
    ("register", "wanted"),
    [
        ("register_forward_hook", (False, False, False)),
        ("register_state_dict_post_hook", (True, False, False)),
        ("register_load_state_dict_post_hook", (True, True, False)),
        ("register_load_state_dict_pre_hook", (True, True, True)),
    ],
)
def test_hooks_are_still_seen(register, wanted):
    layer = nn.Linear(1, 1)
    getattr(layer, register)(lambda *_: None)

    assert (modules.has_loading(layer), modules.may_migrate(layer), modules.has_own_loading(layer)) == wanted


def test_members_can_still_be_shared():
    source, target = nn.Sequential(nn.Linear(1, 1)), nn.Module()
    source.scale = nn.Parameter(torch.ones(1))

    modules.share_members(source, target)

    assert list(target.state_dict()) == list(source.state_dict())


@pytest.mark.parametrize("name", [name for name in modules.WRAPPERS if name.startswith("torch.")])
def test_torchs_wrappers_still_have_their_names(name):
    wrapper = pkgutil.resolve_name(name)

    assert f"{wrapper.__module__}.{wrapper.__qualname__}" == name


@pytest.mark.parametrize("wrap", [nn.DataParallel, checkpoint_wrapper, lambda m: torch.compile(m, backend="eager")])
def test_wrappers_still_hold_their_module_where_they_did(wrap):
    layer = nn.Linear(1, 1)

    assert wrappers.unwrap(wrap(layer)) is layer


def test_saving_code_of_the_users_own_is_still_told_from_torchs():
    module = nn.BatchNorm1d(2)
    assert not modules.has_own_saving(module) and not modules.has_own_saving(checkpoint_wrapper(module))
    for register in (module.register_state_dict_pre_hook, module.register_state_dict_post_hook):
        before = sum(map(len, modules.tables(module)))
        with register(lambda *_: None):
            assert modules.has_own_saving(module) and sum(map(len, modules.tables(module))) == before + 1
