"""The requests of a restore from many ranks' files, on S3 behind a proxy that holds each request for 100 ms.

The server is MinIO on loopback. The ranks that restore together are threads.
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from msgspec.structs import replace

import tensorkeep as tk
from benchmarks.harness import options, ranks, report
from benchmarks.harness.report import Target
from tensorkeep.engine.write.save import SaveOptions
from tensorkeep.format import index, manifest
from tensorkeep.format.boxes import Box, Mesh
from tensorkeep.format.manifest import Label
from tensorkeep.run.history import read_manifest
from tensorkeep.session.destinations import Folder
from tensorkeep.session.schemes import place_at
from tensorkeep.session.session import Session
from tensorkeep.storage.local import LocalStore
from tests import minio
from tests.storage.proxy import proxied

_LATENCY = 0.1


def save(job, state_of, location, storage_options=None):
    def work(group):
        folder = Folder(place_at(location, storage_options))
        Session(SaveOptions(), lambda: group).save(state_of(group), folder, Label, blocking=True)

    job.run(work)


def restore(job, state_of, location, storage_options=None):
    """Returns each rank's state."""

    def work(group):
        state = state_of(group)
        Session(SaveOptions(), lambda: group).restore(state, lambda: Folder(place_at(location, storage_options)))
        return state

    return job.run(work)


def copies(group, scale=1.0):
    """As under DDP: equal tensors, of which each rank writes one."""
    return {f"w{number}": torch.full((4,), scale * number) for number in range(group.size)}


def many_rows(count, folder, store):
    """A checkpoint of `count` ranks with one row of ones each. They are copies of a real rank's files."""
    tk.save({"w": torch.ones(1, 4)}, folder)
    saved = read_manifest(LocalStore(folder))
    (own,), (file,) = (list(folder.glob(pattern)) for pattern in ("*.index", "*.safetensors"))
    first, data = index.decode(own.read_bytes(), saved.indexes[0], 1, ""), file.read_bytes()
    tensor = replace(first.catalog.tensors[0], shape=(count, 4), writers=index.Grid(0, (0,)))
    catalog = index.Catalog([tensor], [Mesh((count,), tuple(range(count)))])

    def write(rank):
        shards = [replace(first.shards[0], box=Box((rank, 0), (1, 4)))]
        encoded = index.encode(replace(first, shards=shards, catalog=None if rank else catalog))
        store.put(manifest.data_name(saved.attempt, rank, 0), data)
        store.put(manifest.index_name(saved.attempt, rank), encoded)
        return manifest.seal(encoded)

    with ThreadPoolExecutor(8) as pool:
        store.put(manifest.NAME, manifest.encode(replace(saved, indexes=list(pool.map(write, range(count))))))


def metadata(proxy):
    """The requests that read no tensor: all but the ranges that start past a header."""
    return [r for r in proxy.requests if r.headers.get("range", "bytes=0-").startswith("bytes=0-")]


def _timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def main(argv):
    args = options.parser(__doc__).parse_args(argv)
    many, sizes = (20, (4, 8)) if args.tiny else (1_000, (8, 16, 32))
    report.heading(f"indexes: each request takes {report.seconds(_LATENCY)}")
    report.note(f"load before the run: {os.getloadavg()[0]:.1f}")
    store, table = ranks.serve(ranks.listen()), []
    with options.scratch(args) as folder, minio.serve(folder) as server, proxied(server) as proxy:
        proxy.intercept = lambda _: time.sleep(_LATENCY)
        proxy.socket.listen(4096)

        def row(title, work):
            proxy.requests.clear()
            result, seconds = _timed(work)
            counts = len(proxy.seen(r"\.index")), len(metadata(proxy)), len(proxy.requests)
            table.append([title, report.seconds(seconds), *(f"{count:,}" for count in counts)])
            return result, seconds

        many_rows(many, folder / "row", place_at(root := server.new_root(), server.options).store)

        def open_all():
            source = tk.open(root, storage_options=proxy.options)._reader.source
            source.check(source.tree()["w"])

        _, opening = row(f"one process opens {many:,} indexes and headers", open_all)
        loaded, _ = row("  and loads all their shards", lambda: tk.load(root, storage_options=proxy.options))
        assert torch.equal(loaded["w"], torch.ones(many, 4))
        for size in sizes:
            save(job := ranks.Job(store.port, size), copies, root := server.new_root(), server.options)
            states, _ = row(
                f"{size} ranks restore what each has written a part of",
                lambda: restore(job, lambda group: copies(group, 0.0), root, proxy.options),
            )
            assert all(state[f"w{size - 1}"][0] == size - 1 for state in states)
    report.table(["", "time", "requests for indexes", "for any metadata", "in all"], table)
    report.targets([Target(f"opening {many:,} indexes", opening, 10, report.seconds)])


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except minio.NotInstalled as error:
        sys.exit(str(error))
