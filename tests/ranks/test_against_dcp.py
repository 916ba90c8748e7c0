"""Random layouts behind wrappers, saved and restored by DCP and by tensorkeep, which must agree."""

import random
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor as st
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper

import tensorkeep as tk
from tensorkeep.integrations import dcp as stand_in
from tests.launch import launch, outcome
from tests.ranks import layouts
from tests.training import assert_same

SEEDS = range(16)
FORMS = ["plain", "stage", "dtensor", "sharded", "listed", "by hand", "uneven"]
CHANGES = [None, None, None, "added", "renamed", "reshaped"]


class Wrapper:
    def __init__(self, tensors, parts):
        self.tensors, self.parts = tensors, parts

    def state_dict(self):
        return dict(self.tensors)

    def load_state_dict(self, state):
        for name in self.tensors.keys() & state.keys():
            if (new := state[name]) is not (own := self.tensors[name]):
                (own.to_local() if isinstance(own, DTensor) else own).copy_(
                    new.to_local() if isinstance(new, DTensor) else new
                )


def model(seed):
    rng, values = random.Random(seed), torch.Generator().manual_seed(seed)
    shapes = [[rng.randint(2, 9) for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(2, 6))]
    dtypes = [torch.float32, torch.bfloat16, torch.int64]
    return {
        f"layers.{at}.weight": (torch.randn(shape, generator=values) * 99).to(rng.choice(dtypes))
        for at, shape in enumerate(shapes)
    }


def cut(whole, dim, count, rng):
    """The offsets and parts of `count` slices of random sizes, of which some may be empty."""
    edges = [0, *sorted(rng.randint(0, whole.shape[dim]) for _ in range(count - 1)), whole.shape[dim]]
    offsets = [[edge * (other == dim) for other in range(whole.dim())] for edge in edges]
    return [(offsets[at], whole.narrow(dim, edges[at], edges[at + 1] - edges[at]).clone()) for at in range(count)]


def sharded_tensor(whole, slices):
    places = [st.ShardMetadata(at, list(part.shape), f"rank:{rank}/cpu") for rank, (at, part) in enumerate(slices)]
    places = {rank: place for rank, place in enumerate(places) if slices[rank][1].numel()}
    metadata = st.ShardedTensorMetadata(list(places.values()), whole.shape, st.TensorProperties(whole.dtype))
    own = [st.Shard(slices[rank][1], place) for rank, place in places.items() if rank == dist.get_rank()]
    return st.ShardedTensor._init_from_local_shards_and_global_metadata(own, metadata)


def lay_out(whole, form, rng, is_for_dcp):
    """What this rank holds, if anything, and its local tensors. DCP gets the same boxes in a form that it knows."""
    rank, size, dim = dist.get_rank(), dist.get_world_size(), rng.randrange(whole.dim())
    like = {
        "device_mesh": layouts.mesh(size),
        "placements": [Shard(dim)],
        "shape": whole.shape,
        "stride": whole.stride(),
    }
    if form in ("plain", "stage"):
        holders = range(size) if form == "plain" else rng.sample(range(size), rng.randint(1, size - 1))
        return (own := whole.clone(), [own]) if rank in holders else (None, [])
    if form == "dtensor":
        mesh = layouts.mesh(*rng.choice([(size,), (2, 2) if size == 4 else (1, size)]))
        placements = [rng.choice([Replicate(), *map(Shard, range(whole.dim()))]) for _ in range(mesh.ndim)]
        made = distribute_tensor(whole.clone(), mesh, placements, src_data_rank=None)
        return made, [made.to_local()]
    if form == "listed":
        offsets, parts = zip(*cut(whole, dim, 2 * size, rng)[rank::size], strict=True)
        # DCP tells chunks apart by their offsets alone, so an empty one goes where no other begins.
        end = [length * (other == dim) for other, length in enumerate(whole.shape)]
        offsets = [at if part.numel() else end for at, part in zip(offsets, parts, strict=True)]
        kept = [at for at, part in enumerate(parts) if part.numel()] or [0]
        local = LocalShardsWrapper([parts[at] for at in kept], [offsets[at] for at in kept])
        spec = DTensorSpec(like["device_mesh"], (Shard(dim),), TensorMeta(whole.shape, whole.stride(), whole.dtype))
        return DTensor(local, spec, requires_grad=False), list(parts)
    slices = cut(whole, dim, size, rng)
    offset, part = slices[rank]
    if size == 4 and rng.random() < 0.5:
        like |= {"device_mesh": layouts.mesh(2, 2), "placements": [Shard(dim)] * 2}
    if form == "sharded" or is_for_dcp:
        return sharded_tensor(whole, slices), [part]
    return tk.Sharded(part, whole.shape, offset) if form == "by hand" else DTensor.from_local(part, **like), [part]


def wrap(wholes, seed, is_for_dcp):
    rng = random.Random(seed)
    made = {name: lay_out(whole, rng.choice(FORMS), rng, is_for_dcp) for name, whole in wholes.items()}
    tensors = {name: tensor for name, (tensor, _) in made.items() if tensor is not None}
    return Wrapper(tensors, {name: parts for name, (_, parts) in made.items()})


def save(folder):
    for seed in SEEDS:
        dcp.save({"model": wrap(model(seed), f"{seed}", True)}, checkpoint_id=folder / f"dcp-{seed}")
        saved = tk.save({"model": wrap(model(seed), f"{seed}", False)}, folder / f"ours-{seed}")
        assert_same(tk.load(saved)["model"], model(seed))
        stand_in.async_save({"model": wrap(model(seed), f"{seed}", False)}, checkpoint_id=folder / f"stand-in-{seed}")


def changed(wholes, change):
    name = next(iter(wholes))
    if change == "renamed":
        return {f"net.{name}": whole for name, whole in wholes.items()}
    if change == "reshaped":
        return wholes | {name: torch.cat([wholes[name]] * 2)}
    return wholes | {"head.weight": wholes[name]} if change else wholes


def restore(folder):
    seen = Counter()
    for seed in SEEDS:
        layout = f"{seed} on {dist.get_world_size()}"
        wholes = changed(model(seed), change := random.Random(layout).choice(CHANGES))
        blank = {name: torch.zeros_like(whole) for name, whole in wholes.items()}
        try:
            dcp.load({"model": (theirs := wrap(blank, layout, True))}, checkpoint_id=folder / f"dcp-{seed}")
        except CheckpointException:
            theirs = None
        assert (theirs is None) == bool(change), layout
        for source in ("ours", "dcp"):
            state = {"model": wrap(blank, layout, False)}
            if theirs:
                assert tk.restore(state, folder / f"{source}-{seed}").inexact == [], layout
                assert_same(state["model"].parts, theirs.parts, layout)
                assert_same(state["model"].parts, wrap(wholes, layout, False).parts, layout)
            else:
                # A bare tensor of another shape is left to the wrapper, whose `copy_` raises.
                with pytest.raises((tk.CheckpointError, RuntimeError) if change == "reshaped" else tk.MismatchError):
                    tk.restore(state, folder / f"{source}-{seed}")
        for source in ("stand-in", "dcp"):
            with nullcontext() if theirs else pytest.raises(tk.MismatchError):
                stand_in.load(
                    {"model": (ours := wrap(blank, layout, False))}, checkpoint_id=folder / f"{source}-{seed}"
                )
            assert_same(ours.parts, wrap(wholes if theirs else blank, layout, False).parts, layout)
        seen[change] += 1
    return seen


def test_equal_values_and_an_error_wherever_dcp_raises(tmp_path):
    four = launch(4, [save, restore], tmp_path, timeout=900)
    outcome(four["save"])
    seen = outcome(four["restore"])[0] + outcome(launch(3, [restore], tmp_path, timeout=900)["restore"])[0]
    assert seen.keys() == set(CHANGES)
