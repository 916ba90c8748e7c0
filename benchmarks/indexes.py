"""The requests of a restore from many ranks' files, on S3 behind a proxy that holds each request for 100 ms.

The server is MinIO on loopback. The ranks are threads that make real saves and restores.
"""

import os
import sys
import time

import torch

import tensorkeep as tk
from benchmarks.harness import options, ranks, report
from benchmarks.harness.report import Target
from tensorkeep.engine.write.save import SaveOptions
from tensorkeep.format.manifest import Label
from tensorkeep.session.destinations import Folder
from tensorkeep.session.schemes import place_at
from tensorkeep.session.session import Session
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


def rows(group):
    return {"w": tk.Sharded(torch.full((1, 4), float(group.rank)), (group.size, 4), (group.rank, 0))}


def copies(group, scale=1.0):
    """As under DDP: equal tensors, of which each rank writes one."""
    return {f"w{number}": torch.full((4,), scale * number) for number in range(group.size)}


def metadata(proxy):
    """The requests that read no tensor: all but the ranges that start past a header."""
    return [r for r in proxy.requests if r.headers.get("range", "bytes=0-").startswith("bytes=0-")]


def _timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def main(argv):
    args = options.parser(__doc__).parse_args(argv)
    many, sizes = (20, (4, 8)) if args.tiny else (1_000, (16, 32, 64))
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

        save(ranks.Job(store.port, many), rows, root := server.new_root(), server.options)

        def open_all():
            source = tk.open(root, storage_options=proxy.options)._reader.source
            source.check(source.tree()["w"])

        _, opening = row(f"one process opens {many:,} indexes and headers", open_all)
        loaded, _ = row("  and loads all their shards", lambda: tk.load(root, storage_options=proxy.options))
        assert loaded["w"][:, 0].tolist() == list(range(many))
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
