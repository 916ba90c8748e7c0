"""Random states of all kinds. Two runs with one seed build what one script would, with other values in it."""

import argparse
import dataclasses
import datetime as dt
import decimal
import enum
import uuid
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from functools import partial
from pathlib import Path
from random import Random
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler

import tensorkeep as tk
from tests.state.stored import Holder
from tests.state.subclasses import Scaled

NAMES = ["a", "b", "a.b", "a/b", "a\\", "", "0", "*", "é\n", "\udcff", "state", "params", "value", "_metadata"]
KEYS = [*NAMES, 0, 1, -1, 2**70, 0.5, None, b"a", (1, "a"), frozenset({1})]
SHAPES = [(), (0,), (1,), (3,), (2, 3), (2, 0, 2), (2, 3, 2, 2)]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.complex64]

Pair = namedtuple("Pair", "first second")
Phase = enum.Enum("Phase", "WARM MAIN LAST", module=__name__)


@dataclasses.dataclass
class Record:
    first: object
    second: object


@dataclasses.dataclass(frozen=True)
class Frozen:
    first: object
    second: object


@dataclasses.dataclass
class Derived:
    first: object
    second: dataclasses.InitVar[object]

    def __post_init__(self, second):
        self.derived = second


class Registered:
    def __init__(self, content):
        self.content = content


tk.register_type(Registered, lambda registered: registered.content, Registered)


class Builder:
    """Makes one value. `form` decides what the script does, and `run` what happens in this run of it.

    With `drift`, the runs differ in form too: in what is aliased, what is still `None`, and how far lists have grown.
    """

    def __init__(self, seed, run, makers, drift):
        self.form, self.run, self._makers, self._drift = Random(seed), run, makers, drift

    def sometimes(self, chance):
        """The same in each run, unless they drift."""
        always = self.form.random() < chance
        return self.run.random() < chance if self._drift else always

    def drifts(self, chance):
        return self._drift and self.run.random() < chance

    def twins(self, count, makers=None):
        """Values of one form."""
        seed, makers = self.form.random(), makers or self._makers
        maker = self.form.choice(makers)
        # Each level has fewer kinds that nest, so that the state ends.
        inner = [other for other in makers if other not in NESTING or self.form.random() < 0.4]
        return [maker(Builder(seed, self.run, inner, self._drift)) for _ in range(count)]

    def value(self):
        return self.twins(1)[0]

    def data(self):
        """A value without an object in it."""
        return self.twins(1, [maker for maker in self._makers if maker in DATA])[0]

    def tensor(self, shape, dtype=torch.float32):
        return (torch.randn(shape, generator=torch.Generator().manual_seed(self.run.getrandbits(32))) * 9).to(dtype)


def scalar(b):
    n = b.run.randrange(100)
    moment = dt.datetime(2020, 1, 1 + n % 28, tzinfo=dt.timezone(dt.timedelta(minutes=n)))
    numbers = [n, -(n << 70), n / 7, bool(n % 2), complex(n, -0.0), b.run.choice([-0.0, float("nan"), float("inf")])]
    texts = [b.run.choice(NAMES), bytes([n]), bytearray([n] * (n % 3)), Path(str(n))]
    others = [
        None,
        range(n),
        moment,
        dt.timedelta(n),
        uuid.UUID(int=n),
        decimal.Decimal(n).scaleb(-2),
        Phase(1 + n % 3),
    ]
    foreign = [np.float32(n), np.int8(n), torch.Size([n]), b.run.choice(DTYPES), set(b.run.sample(KEYS, n % 4))]
    return b.form.choice(numbers + texts + others + foreign)


def tensor(b):
    made = b.tensor(b.form.choice(SHAPES), b.form.choice(DTYPES))
    turned = made.permute(list(reversed(range(made.dim()))))
    return b.form.choice(
        [made, made, turned, made.conj(), made.expand(2, *made.shape), nn.Parameter(made.real.float())]
    )


def special_tensor(b):
    dense = b.tensor((4, 3)).relu()
    ways = [
        dense.to_sparse,
        dense.to_sparse_csr,
        lambda: torch.quantize_per_tensor(dense, b.run.random() + 0.1, 1, torch.qint8),
        lambda: Scaled(dense.to(torch.int8), b.tensor((4, 1))),
    ]
    return b.form.choice(ways)()


def array(b):
    made = b.tensor(b.form.choice(SHAPES)).numpy().astype(b.form.choice(["f4", "f8", "u4", "?", "U3", "i1,f4"]))
    return made.T if b.form.random() < 0.3 else made


def views(b):
    base = b.tensor((4, 4))
    base = base.numpy() if b.form.random() < 0.3 else base
    parts = b.form.sample([base, base[:2], base[1:3], base[2:], base.T, base[:, 1], base.reshape(-1)[::5], base[:]], 3)
    return [part + b.run.randrange(2) if b.sometimes(0.3) else part for part in parts]


def generator(b):
    make = b.form.choice([Random, np.random.default_rng, np.random.RandomState, torch.Generator().manual_seed])
    return make(b.run.getrandbits(32))


def history(b):
    """What grows as a run goes on."""
    items = b.twins(b.run.randrange(4), [scalar, tensor, array])
    # An empty list has no pattern for the class of its items, and that is told.
    items = [item for item in items if b.drifts(1) or not isinstance(item, Phase)]
    items = [item.detach() if isinstance(item, torch.Tensor) else item for item in items]
    numbered = dict(zip(b.run.sample(range(5), len(items)), items, strict=True))
    counts = Counter(b.run.sample(NAMES, len(items)))
    return b.form.choice([items, deque(items, 3), numbered, defaultdict(list, numbered), counts])


def sequence(b):
    return b.form.choice([list, tuple, deque])(b.value() for _ in range(b.form.randrange(4)))


def mapping(b):
    items = [(key, b.value()) for key in b.form.sample(b.form.choice([NAMES, KEYS]), b.form.randrange(4))]
    return b.form.choice([dict, OrderedDict])(item for item in items if not b.drifts(0.05))


def record(b):
    kind = b.form.choice([Pair, Record, Frozen, Derived, SimpleNamespace, argparse.Namespace])
    return kind(first=b.value(), second=b.value())


def registered(b):
    return Registered(b.twins(1, [scalar, tensor, array, sequence, mapping])[0])


def aliases(b):
    first, *others = b.twins(b.form.choice([2, 3]))
    items = [first, *(first if b.sometimes(0.6) else other for other in others)]
    return b.form.choice([items, dict(zip(NAMES, items, strict=False))])


def late(b):
    """Is `None` until the run gets to it."""
    value = b.data()
    return None if b.drifts(0.5) else value


def holder(b):
    return Holder(b.value())


class Net(nn.Module):
    def __init__(self, b, may_untie):
        super().__init__()
        first = nn.LazyLinear(4) if b.form.random() < 0.2 else nn.Linear(4, 4)
        extra = b.form.choice([nn.BatchNorm1d(4), nn.Tanh(), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))])
        self.layers = nn.Sequential(first, extra, nn.Linear(4, 4), nn.Linear(4, 4, bias=False))
        if b.sometimes(0.3) if may_untie else b.form.random() < 0.3:
            self.layers[3].weight = self.layers[2].weight
        self.layers[2].bias.requires_grad_(not b.sometimes(0.2))
        self.register_buffer("table", b.tensor((2, 3), b.form.choice(DTYPES)).T)
        self.extra = [b.data()] if b.form.random() < 0.3 else None

    def forward(self, batch):
        return self.layers(batch)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


OPTIMIZERS = [
    lambda groups: torch.optim.SGD(groups, 0.1, momentum=0.9),
    lambda groups: torch.optim.AdamW(groups, amsgrad=True),
    lambda groups: torch.optim.Adam(groups, fused=True),
    torch.optim.Adagrad,
    torch.optim.NAdam,
    torch.optim.Adafactor,
]
SCHEDULERS = [
    lambda optim: lr_scheduler.CosineAnnealingLR(optim, 9),
    lambda optim: lr_scheduler.MultiStepLR(optim, [1, 3]),
    lambda optim: lr_scheduler.LambdaLR(optim, lambda step: 0.9**step),
    lambda optim: lr_scheduler.SequentialLR(optim, [lr_scheduler.LinearLR(optim), lr_scheduler.StepLR(optim, 1)], [2]),
]


def step(model, optim, sched, width):
    optim.zero_grad()
    model(torch.linspace(-1, 1, 3 * width).view(3, -1)).square().mean().backward()
    optim.step()
    sched.step()


def trained(b, model, optimizers, width):
    parameters = list(model.parameters())
    cut = b.form.randrange(4)
    optim = b.form.choice(optimizers)([{"params": part} for part in (parameters[:cut], parameters[cut:]) if part])
    sched = b.form.choice(SCHEDULERS)(optim)
    model.go_on = partial(step, model, optim, sched, width)
    for _ in range(b.run.randrange(3)):
        model.go_on()
    return dict(b.form.sample([("model", model), ("optim", optim), ("sched", sched)], 3))


def training(b):
    torch.manual_seed(b.run.getrandbits(32))
    model = Net(b, may_untie=False)
    model(torch.ones(3, 4))
    return trained(b, model, OPTIMIZERS, 4)


def module(b):
    torch.manual_seed(b.run.getrandbits(32))
    model = Net(b, may_untie=True)
    if not b.drifts(0.5):
        model(b.tensor((3, 4)))
    return model


NESTING = [sequence, mapping, record, aliases, holder, late, registered]
DATA = [scalar, tensor, special_tensor, array, views, history, sequence, mapping, record, registered, aliases, late]
MAKERS = [*DATA, scalar, generator, holder, training, module]


def build(seed, run, drift, makers=MAKERS):
    b = Builder(seed, Random(f"{seed} {run}"), makers, drift)
    return {name: b.value() for name in b.form.sample(NAMES, 3)}
