import pkgutil

import pytest
import torch
from torch.optim import lr_scheduler

from tensorkeep.compat import optimizers


def sgd():
    return torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1, momentum=0.9)


def test_a_step_is_still_known_from_within():
    assert sgd().step(optimizers.is_inside_step) is True
    assert not optimizers.is_inside_step()


@pytest.mark.parametrize("register", ["register_load_state_dict_pre_hook", "register_load_state_dict_post_hook"])
def test_load_hooks_are_still_seen(register):
    optimizer = sgd()
    assert not optimizers.has_own_loading(optimizer)

    getattr(optimizer, register)(lambda *_: None)

    assert optimizers.has_own_loading(optimizer)


def test_schedulers_still_keep_their_lists():
    optimizer = sgd()
    schedulers = [lr_scheduler.CyclicLR(optimizer, 0.1, 1), lr_scheduler.LambdaLR(optimizer, lambda step: 1)]
    state = lr_scheduler.ChainedScheduler(schedulers).state_dict()
    parts = [*state[optimizers.INNER_SCHEDULERS], lr_scheduler.ReduceLROnPlateau(optimizer).state_dict()]

    assert set(optimizers.PER_GROUP) <= {key for part in parts for key in part}


@pytest.mark.parametrize("name", [*optimizers.STAND_INS, *optimizers.PARTITIONED])
def test_stand_ins_still_have_their_names(name):
    pytest.importorskip(name.partition(".")[0])
    kind = pkgutil.resolve_name(name)

    assert f"{kind.__module__}.{kind.__qualname__}" == name
