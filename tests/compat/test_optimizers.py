import pkgutil

import pytest
import torch
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tensorkeep.compat import optimizers
from tests.children import in_child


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


def test_a_hook_can_still_be_put_before_the_global_ones():
    def calls():
        seen = []
        register_optimizer_step_pre_hook(lambda *_: seen.append("earlier"))
        optimizers.run_before_every_step(first := lambda *_: seen.append("first"))
        optimizers.run_before_every_step(first)
        sgd().step()
        return seen

    assert in_child(calls) == ["first", "earlier"]


def test_schedulers_still_keep_their_last_rates_and_private_settings():
    optimizer = sgd()
    inner = lr_scheduler.OneCycleLR(optimizer, 1, 5)
    scheduler = lr_scheduler.SequentialLR(optimizer, [inner], [])
    optimizer.param_groups[0]["lr"] = 7

    optimizers.set_last_rates(scheduler)

    assert scheduler.get_last_lr() == [7]
    assert set(optimizers.PRIVATE_SETTINGS) <= {*scheduler.state_dict(), *inner.state_dict()}


def test_a_function_can_still_be_kept_from_the_compiler():
    seen = []
    hook = optimizers.untraced(lambda: seen.append(torch.compiler.is_compiling()))

    torch.compile(lambda x: (hook(), x + 1), backend="eager")(torch.ones(1))

    assert seen == [False]


def test_hooks_on_the_state_dict_are_still_seen():
    optimizer = sgd()
    assert not optimizers.has_own_saving(optimizer)
    for register in (optimizer.register_state_dict_pre_hook, optimizer.register_state_dict_post_hook):
        with register(lambda *_: None):
            assert optimizers.has_own_saving(optimizer)
