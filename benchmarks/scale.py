"""A simulation: the planning, manifest and read-planning code, fed the metadata of 1,000 and 10,000 ranks.

Every rank holds a shard of each of 1,000 tensors, as under FSDP2, or a copy, as under DDP. There are no
processes, no network and no tensor bytes, so this measures the leader's own work and nothing else.
"""

import sys
import time

import msgspec
import torch

from benchmarks.harness import options, report
from benchmarks.harness.report import Target
from tensorkeep.engine.read.native import NativeSource
from tensorkeep.engine.write.agree import Pool
from tensorkeep.engine.write.job import Written, complete
from tensorkeep.engine.write.outline import Outline, digest, outline
from tensorkeep.engine.write.plan import Planner
from tensorkeep.format import boxes, index, manifest, values
from tensorkeep.format.boxes import Mesh
from tensorkeep.format.tree import Read
from tensorkeep.state.leaves import Leaf, Motion, Role
from tensorkeep.state.sharded import Split
from tensorkeep.storage.local import LocalStore

SHAPE = (100_003, 8)
ATTEMPT = manifest.new_attempt()


def leaves(ranks, tensors, is_sharded):
    """Rank 0's. The other ranks' outlines are the same bytes, since an outline names no rank's own box."""
    split = Split(Mesh((ranks,), tuple(range(ranks))), ((0, 0),)) if is_sharded else None
    box = boxes.cut(boxes.whole(SHAPE), 0, ranks if is_sharded else 1, 0)
    role, shards = Role.SHARDED if is_sharded else Role.REPLICATED, [(box, torch.zeros(box.size))]
    return [
        Leaf(f"model/layers.{n}.weight", torch.float32, SHAPE, shards, role, split, True, False, Motion.TRAINED)
        for n in range(tensors)
    ]


class Leader:
    """Does what rank 0 does with each round's messages, from decoding them to encoding its reply."""

    def __init__(self, ranks, held):
        self.ranks, self._pool, self._planner = ranks, Pool(), Planner(range(ranks))
        self._parts = {digest(part): part for part in outline(held, tuple(range(ranks)), 0)}
        self._digests = [digest(part) for part in outline(held, tuple(range(ranks)), 0)]

    def _gather(self, message, kind=object):
        return map(msgspec.msgpack.Decoder(kind).decode, [msgspec.msgpack.encode(message)] * self.ranks)

    def _pooled(self, pool, digests):
        senders = pool.choose([keys for _, keys in self._gather((None, digests))])
        return pool.collect([{key: self._parts[key] for key in senders}, *self._gather({})])

    def save(self, seals):
        start = time.perf_counter()
        self.catalog = self._planner.plan([Outline(*own) for own in self._pooled(self._pool, self._digests)])
        msgspec.msgpack.encode(self.catalog)
        # The round on values has the same form, with one part.
        self._pooled(Pool(), self._digests[:1])
        written = list(self._gather(Written(manifest.seal(b""), 1 << 30, False, ["data/position"]), Written))
        for rank, seal in seals.items():
            written[rank].index = seal
        draft = manifest.Manifest(attempt=ATTEMPT, sequence=1, created=0, step=1, tag=None, metrics={})
        self.manifest = manifest.encode(complete(draft, written))
        return time.perf_counter() - start


def write_index(store, rank, ranks, catalog):
    box, shards, at = boxes.cut(boxes.whole(SHAPE), 0, ranks, rank), [], 0
    for tensor in catalog.tensors:
        stop = at + 4 * box.volume
        checksums = bytes(index.CHECKSUM_SIZE * len(list(index.chunks(at, stop, index.SMALLEST_CHUNK))))
        shards.append(index.Shard(tensor.name, box, 0, at, stop, index.SMALLEST_CHUNK, checksums))
        at = stop
    tree = values.encode({tensor.name: values.Ref(tensor.name) for tensor in catalog.tensors}, None)
    data = index.encode(
        index.Index([index.File(at, manifest.seal(b""))], shards, tree, catalog=None if rank else catalog)
    )
    store.put(manifest.index_name(ATTEMPT, rank), data)
    return manifest.seal(data)


def plan_restore(folder, leader):
    """A middle rank of a job with a third of the ranks plans its reads. Returns seconds, opened and needed."""
    ranks, whole, store = leader.ranks, boxes.whole(SHAPE), LocalStore(folder)
    wanted = boxes.cut(whole, 0, ranks // 3, ranks // 6)
    needed = {0} | {rank for rank in range(ranks) if boxes.cut(whole, 0, ranks, rank).overlap(wanted)}
    # Only these exist, so opening any other fails.
    leader.save({rank: write_index(store, rank, ranks, leader.catalog) for rank in needed})
    start = time.perf_counter()
    source, into = NativeSource(store, manifest.decode(leader.manifest, "")), torch.empty(wanted.size)
    source.plan([Read(stored, wanted, into) for stored in source.tree().values()])
    return time.perf_counter() - start, len(source.metadata.indexes), len(needed)


def main(argv):
    args = options.parser(__doc__).parse_args(argv)
    sizes, tensors = ((10, 100), 20) if args.tiny else ((1_000, 10_000), 1_000)
    report.heading(f"scale: a simulation with {tensors:,} tensors on each rank")
    rows, work, manifests = [], [], []
    for ranks in sizes:
        for is_sharded in (True, False):
            leader = Leader(ranks, leaves(ranks, tensors, is_sharded))
            first, *later = (leader.save({}) for _ in range(args.rounds + 1))
            row = [f"{ranks:,} {'sharded' if is_sharded else 'replicated'}", report.seconds(first)]
            row += [report.seconds(sorted(later)[len(later) // 2]), f"{len(leader.manifest) / 1e6:.2f} MB"]
            row.append(f"{len(msgspec.msgpack.encode(leader.catalog)) / 1e6:.2f} MB")
            if is_sharded:
                with options.scratch(args) as folder:
                    seconds, opened, needed = plan_restore(folder, leader)
                row += [report.seconds(seconds), f"{opened} of {needed} needed"]
            rows.append(row)
            work.append(max(first, *later))
            manifests.append(len(leader.manifest) / 1e6)
    report.table(["ranks", "leader, first", "later", "manifest", "catalog", "read plan", "indexes opened"], rows)
    report.targets(
        [
            Target("the leader's work in a save", max(work), 2, report.seconds),
            Target("manifest", max(manifests), 10, lambda size: f"{size:.2f} MB"),
        ]
    )


if __name__ == "__main__":
    main(sys.argv[1:])
