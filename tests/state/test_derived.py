"""Any box of a derived tensor has what the conversion would have given."""

import random

import pytest
import torch

from tensorkeep.format import boxes
from tensorkeep.format.boxes import Box
from tensorkeep.format.tree import Read, Stored
from tensorkeep.state.hub.derived import Derived, Tracer

MOVES = [
    lambda a, b, d: torch.cat([a, b], dim=d),
    lambda a, b, d: torch.cat((b, a, b), d - a.dim()),
    lambda a, b, d: torch.stack([a, b], dim=d),
    lambda a, b, d: torch.stack([a, b], -1),
    lambda a, b, d: torch.chunk(a, 2, dim=d)[-1].contiguous(),
    lambda a, b, d: a.split(1, d)[-1].squeeze(d) if a.dim() > 1 else a.clone(),
    lambda a, b, d: a.squeeze(d) if a.dim() > 1 else a,
    lambda a, b, d: torch.transpose(a, dim0=d, dim1=-1).contiguous(),
]
OTHERS = [
    lambda a, b, d: a.reshape(-1, a.shape[d]),
    lambda a, b, d: a.permute(*range(1, a.dim()), 0) * 2 + 1,
    lambda a, b, d: a[torch.tensor([0, 0])],
    lambda a, b, d: torch.cat([a, b.double()], d).float(),
    lambda a, b, d: a.unbind(d)[-1][None],
]


class Source:
    def __init__(self, tensors):
        self.tensors, self.count = tensors, 0

    def check(self, stored):
        assert stored in self.tensors

    def read(self, reads):
        for read in reads:
            read.into.copy_(self.tensors[read.stored][read.box.within(boxes.whole(read.stored.shape))])
            self.count += read.box.volume


def convert(pair, steps):
    for step, number in steps:
        pair = [step(a, b, number % a.dim()) for a, b in (pair, pair[::-1])]
    return pair[0]


@pytest.mark.parametrize("calls", [MOVES, MOVES + OTHERS], ids=["moves", "any"])
def test_box_has_the_converted_values_and_moves_read_no_more(calls):
    draw = random.Random(0)
    for _ in range(150):
        shape = tuple(draw.randint(1, 4) for _ in range(draw.randint(1, 3)))
        source = Source({Stored(name, torch.float32, shape): torch.randn(shape) for name in "ab"})
        steps = [(draw.choice(calls), draw.randrange(12)) for _ in range(draw.randint(1, 4))]
        wanted = convert(list(source.tensors.values()), steps)
        with (tracer := Tracer(derived := Derived(source))):
            hollow = convert(list(map(tracer.hollow, source.tensors)), steps)

        offset = tuple(draw.randrange(length) for length in wanted.shape)
        box = Box(offset, tuple(draw.randint(1, n - at) for n, at in zip(wanted.shape, offset, strict=True)))
        into = torch.empty((*box.size, 2), dtype=torch.float64)[..., 1]
        derived.read([Read(tracer.stored(hollow), box, into)])
        assert torch.equal(into, wanted[box.within(boxes.whole(wanted.shape))].double())
        assert calls != MOVES or source.count == box.volume


@pytest.mark.parametrize("call", [lambda t: t.mul_(2), lambda t: t.__setitem__(0, 1), lambda t: t.__imul__(2)])
def test_change_in_place_is_refused(call):
    tracer = Tracer(Derived(Source({})))
    with pytest.raises(NotImplementedError, match="in place"), tracer:
        call(tracer.hollow(Stored("a", torch.float32, (2,))))
