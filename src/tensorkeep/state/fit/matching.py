"""The state of one attempt to match a stored tree to live objects, and the matching of tensors.

Matching touches nothing. It gives reads to do, and for each live value a `Finish` to call after them.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tensorkeep.format import boxes, paths, tree
from tensorkeep.format.composite import Composite
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Read, Stored, Tree
from tensorkeep.state import sharded, wrappers
from tensorkeep.state.allocate import CPU, Allocator, with_huge_pages
from tensorkeep.state.fit.advice import Inventory
from tensorkeep.state.fit.report import Report
from tensorkeep.state.leaves import tie_key
from tensorkeep.state.selection import Selection
from tensorkeep.state.sharded import Sharded, Shards
from tensorkeep.state.survey import Survey

# Completes the restore of one live value, and returns what belongs in its place.
Finish = Callable[[], Any]
# Matches a live value to the stored one at these keys.
Fitter = Callable[[Any, Any, Keys], Finish]

DIFFERED = "differed between the ranks that saved it; every rank has rank 0's"


@dataclass
class Tie:
    """One live tensor that two stored ones are meant for. They must be equal."""

    paths: tuple[str, str]
    stored: tuple[Stored, Stored]
    boxes: list[boxes.Box]


@dataclass
class Matching:
    survey: Survey
    selection: Selection
    # The wanted part of all ranks' values, and of this rank's own if it had any.
    stored: Tree
    own: Tree
    allocator: Allocator
    device: torch.device | None
    # The checkpoint was saved on another number of ranks.
    resized: bool
    report: Report = field(default_factory=Report)
    ties: list[Tie] = field(default_factory=list)
    # Live tensors that the reads write to.
    written: list[torch.Tensor] = field(default_factory=list)
    # By an optimizer's id: for each live parameter group, the stored group that it goes on from.
    regrouped: dict[int, list[int | None]] = field(default_factory=dict)
    # The paths of the data loaders, which judge for themselves whether they can go on exactly.
    loaders: list[str] = field(default_factory=list)
    _filled: dict[Hashable, tuple[Stored, Keys, object]] = field(default_factory=dict)

    @cached_property
    def parameters(self) -> dict[Hashable, Stored]:
        """The stored tensors by the names that an optimizer would know them by."""
        return {paths.dotted(keys): leaf for keys, leaf in tree.leaves(self.stored) if type(leaf) is Stored}

    def inventory(self) -> Inventory:
        live: dict[str, boxes.Shape | None] = {}
        modules = []
        for keys, entry in self.survey.entries:
            if isinstance(entry, torch.nn.Module):
                own = {paths.join((*keys, key)): _shape(v) for key, v in self.survey.view(entry).values.items()}
                modules.append(list(own))
                live |= own
            elif isinstance(wrappers.bare(entry), Optimizer | LRScheduler):
                names = ["param_groups"] if isinstance(entry, Optimizer) else entry.state_dict()
                live |= {paths.join((*keys, name)): None for name in names}
        return Inventory(dict(_shapes(self.stored, ())), live, modules, self.selection.renaming.origins)

    def absent(self, keys: Keys) -> None:
        """Note a live value that has no stored one."""
        path = paths.join(keys)
        (self.report.skipped if self.selection.excludes(path) else self.report.missing).append(path)

    def refuse(self, keys: Keys, stored: Any, wanted: str) -> None:
        self.report.problems[paths.join(keys)] = f"stored {describe(stored)}, wanted {wanted}"

    def place(self, live: torch.Tensor) -> torch.device:
        """Where a new tensor goes that belongs with `live`."""
        if sharded.is_dtensor(live):
            return sharded.mesh_device(live)
        return self.device or (CPU if live.is_meta else live.device)

    def fresh(self, node: Any, device: torch.device | None = None) -> Finish:
        self.report.matched += 1
        return self.allocator.value(node, self.device or device or CPU)

    def fill(self, live: torch.Tensor | Sharded, stored: Stored, keys: Keys) -> None:
        """Read `stored` straight into the memory of `live`, which has its shape."""
        parts = sharded.of_dtensor(live, paths.join(keys)) if sharded.is_dtensor(live) else live
        if isinstance(parts, Sharded):
            identity: Hashable = id(live)
            shards = parts.shards
        else:
            identity, shards = tie_key(parts), [(boxes.whole(stored.shape), parts)]
        if self.claim(identity, live, stored, keys, shards):
            for box, tensor in shards:
                self.allocator.reads.append(Read(stored, box, tensor))
                self.written.append(tensor)

    def is_taken(self, live: torch.Tensor, stored: Stored) -> bool:
        """Whether another stored tensor is already meant for this memory."""
        return self._filled.get(tie_key(live), (stored,))[0] != stored

    def claim(self, identity: Hashable, live: object, stored: Stored, keys: Keys, shards: Shards) -> bool:
        """Whether `stored` is the first that is meant for this memory. Any later one must equal it."""
        if first := self._filled.get(identity):
            if first[0] != stored:
                held = [box for box, _ in shards]
                self.ties.append(Tie((paths.join(first[1]), paths.join(keys)), (first[0], stored), held))
            return False
        self._filled[identity] = stored, keys, live
        return True

    def fits(self, live: torch.Tensor | Sharded, stored: Any, keys: Keys) -> bool:
        """Whether `stored` can go into `live`. Reports why not, or what would be lost."""
        if not isinstance(stored, Stored) or stored.shape != tuple(live.shape):
            self.refuse(keys, stored, str(list(live.shape)))
            return False
        if stored.dtype != live.dtype:
            if not (stored.dtype.is_floating_point and live.dtype.is_floating_point) and not (
                stored.dtype.is_complex and live.dtype.is_complex
            ):
                self.report.problems[paths.join(keys)] = f"stored {stored.dtype}, wanted {live.dtype}"
                return False
            self.note_conversion(stored, live.dtype, keys)
        self.note_origin(stored, keys)
        self.report.matched += 1
        return True

    def note_conversion(self, stored: Stored, dtype: torch.dtype, keys: Keys) -> None:
        old, new = torch.finfo(stored.dtype), torch.finfo(dtype)
        if new.eps > old.eps or new.max < old.max or new.tiny > old.tiny:
            self.report.inexact[paths.join(keys)] = f"narrowed from {stored.dtype} to {dtype}"

    def note_origin(self, stored: Stored, keys: Keys) -> None:
        if self.resized and stored.rank is not None:
            self.report.inexact[paths.join(keys)] = DIFFERED

    def tensor(self, live: torch.Tensor | Sharded, stored: Any, keys: Keys) -> Finish:
        """Restore a live tensor, which stays the object that it is."""
        if isinstance(live, Sharded) or is_dense(live):
            if not self.fits(live, stored, keys):
                return lambda: live
            if isinstance(live, Sharded) or has_memory(live):
                self.fill(live, stored, keys)
                return lambda: live
            return self._materialise(live, stored, keys)
        kind = "quantized" if live.is_quantized else str(live.layout).removeprefix("torch.")
        if not isinstance(stored, Composite) or stored.kind != kind or stored.about["shape"] != live.shape:
            self.refuse(keys, stored, f"{kind} {list(live.shape)}")
            return lambda: live
        value = self.fresh(stored, live.device)

        def finish() -> torch.Tensor:
            # The number of elements in a sparse tensor may change, which `copy_` does not allow for.
            swap(live, value() if live.is_quantized else value().to(live.dtype))
            return live

        return finish

    def _materialise(self, live: torch.Tensor, stored: Stored, keys: Keys) -> Finish:
        """Give a meta or expanded tensor real memory. Ties and optimizers go on seeing the same object."""
        if earlier := self._filled.get(("meta", id(live))):
            assert isinstance(earlier[2], torch.Tensor)
            self.fill(earlier[2], stored, keys)
            return lambda: live
        device = self.place(live) if live.is_meta else live.device
        real = with_huge_pages(torch.empty_like(live, device=device, requires_grad=False))
        self._filled["meta", id(live)] = stored, keys, real
        self.fill(real, stored, keys)

        def finish() -> torch.Tensor:
            swap(live, real)
            return live

        return finish


def _shape(live: Any) -> boxes.Shape | None:
    is_known = not torch.nn.parameter.is_lazy(live) and isinstance(live, torch.Tensor | Sharded)
    return tuple(live.shape) if is_known else None


def _shapes(node: Any, keys: Keys) -> Iterator[tuple[str, boxes.Shape | None]]:
    if tree.is_optimizer(node):
        yield paths.join((*keys, "param_groups")), None
    elif (items := tree.children(node)) and node:
        for key, item in items:
            yield from _shapes(item, (*keys, key))
    else:
        yield paths.join(keys), getattr(node, "shape", None)


def swap(live: torch.Tensor, new: torch.Tensor) -> None:
    """Make `live` the tensor that `new` is, for all who hold it."""
    if not sharded.is_dtensor(live):
        # `swap_tensors` would lose a parameter's subclass, and refuses the weights of an RNN, which has weak
        # references to them.
        torch._C._swap_tensor_impl(live, new.detach().requires_grad_(live.requires_grad))
        return
    if isinstance(live, torch.nn.Parameter):
        new = torch.nn.Parameter(new, live.requires_grad)
    vars(new).update(vars(live))
    torch.utils.swap_tensors(live, new)


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether each element of a dense tensor has a place of its own. Those of an expanded one do not."""
    strides = tensor.stride()
    is_expanded = 0 in strides and any(step == 0 and size > 1 for step, size in zip(strides, tensor.shape, strict=True))
    return not tensor.is_meta and not (is_expanded and tensor.numel())


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized


def describe(stored: Any) -> str:
    if isinstance(stored, Stored):
        return str(list(stored.shape))
    if isinstance(stored, Composite):
        return f"{stored.kind} {list(stored.about.get('shape', ()))}".removesuffix(" []")
    length = f" of {len(stored)}" if type(stored) in tree.SEQUENCES else ""
    return f"a {type(stored).__name__}{length}"
