"""Where the roots of a schedule are, and how each node reaches them."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tests import minio as server
from tests import mounts
from torture import sabotage
from torture.writers import bucket
from torture.writers.scheduler import Scheduler

NODES = ("writer-a", "writer-b", "pruner", "copier", "reader")


@dataclass
class Site:
    # By node: the folder or URL that holds the roots, and its environment.
    tops: dict[str, str]
    environments: dict[str, dict[str, str]]
    # A folder that no node has to wait for.
    scratch: Path
    has_locks: bool = True
    # Drops the roots so far.
    clear: Callable[[], None] = lambda: None
    names: Iterator[str] = field(default_factory=lambda: (f"run-{number}" for number in itertools.count()))

    def start(self, scheduler: Scheduler) -> None:
        for node, top in self.tops.items():
            watched = None if "://" in top else top
            scheduler.start(node, self.environments.get(node, {}), watched, self.has_locks, sabotage.for_nodes)


@contextmanager
def folder(scratch: Path, scheduler: Scheduler, has_locks: bool = True) -> Iterator[Site]:
    yield Site(dict.fromkeys(NODES, str(scratch / "roots")), {}, scratch, has_locks)


folder_without_locks = partial(folder, has_locks=False)


@contextmanager
def _bucket(scratch: Path, scheduler: Scheduler, backend: bucket.Backend) -> Iterator[Site]:
    """Each node has an endpoint of its own, which is how its requests are known."""
    keys = {"AWS_ACCESS_KEY_ID": server.ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": server.SECRET_KEY}
    keys |= {"AWS_EC2_METADATA_DISABLED": "true", "HOME": str(scratch)}
    with ExitStack() as stack:
        lock, environments = threading.Lock(), {}
        for node in NODES:
            url = stack.enter_context(bucket.endpoint(backend, partial(scheduler.wait_for_turn, node), lock))
            environments[node] = keys | {"AWS_ENDPOINT_URL": url}
        yield Site(dict.fromkeys(NODES, f"s3://{server.BUCKET}"), environments, scratch)


@contextmanager
def bucket_in_memory(scratch: Path, scheduler: Scheduler) -> Iterator[Site]:
    with _bucket(scratch, scheduler, memory := bucket.MemoryBucket()) as site:
        site.clear = lambda: memory.objects.clear()
        yield site


@contextmanager
def minio(scratch: Path, scheduler: Scheduler) -> Iterator[Site]:
    with server.serve(scratch) as running, _bucket(scratch, scheduler, bucket.forward_to(running.port)) as site:
        yield site


@contextmanager
def two_mounts(scratch: Path, scheduler: Scheduler) -> Iterator[Site]:
    """Each mount has locks and a cache of its own. The first writer is alone on one of them."""
    with (
        server.serve(scratch) as running,
        mounts.s3fs(running, scratch / "one") as one,
        mounts.s3fs(running, scratch / "other") as other,
    ):
        yield Site(dict.fromkeys(NODES, str(other)) | {NODES[0]: str(one)}, {}, scratch)
