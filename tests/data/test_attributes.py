import copy
import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from tensorkeep.data.attributes import Attributes
from tensorkeep.data.generator_search import find_generators
from tests.data.parts import Jitter


def test_generators_are_found_in_modules_partials_and_methods_but_the_global_ones_are_not():
    module, jitter, rng = torch.nn.Sequential(torch.nn.Identity()), Jitter(), random.Random(1)
    module[0].generator = torch.Generator()
    holder = SimpleNamespace(parts={"module": module}, call=partial(print, rng), method=jitter.__init__)
    holder.others = [holder, torch.default_generator, random.SystemRandom()]

    assert set(find_generators({"root": holder}).values()) == {module[0].generator, rng, jitter.rng}


def test_changed_attributes_come_back_in_place_and_settings_stay_those_of_the_new_run():
    old = SimpleNamespace(rank=0, order=[0, 1], pairs=[("a", 1)], array=np.arange(2), tensor=torch.arange(2))
    new = copy.deepcopy(old)
    new.rank, order, array = 1, new.order, new.array
    before, after = Attributes(old), Attributes(new)
    old.order.reverse(), old.pairs.append(("b", 2)), old.tensor.add_(1)
    old.array += 1
    old.passes, old.handle, new.handle, new.leftover = 3, object(), "mine", 1

    after.restore(before.snapshot())

    assert (new.rank, new.passes, new.handle, new.pairs) == (1, 3, "mine", [("a", 1), ("b", 2)])
    assert (order, array.tolist(), new.tensor.tolist()) == ([1, 0], [1, 2], [1, 2])
    assert not hasattr(new, "leftover")
