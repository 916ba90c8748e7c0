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
    # Whether nodes see the store through caches. Then one more node, "judge", sees the store itself.
    is_cached: bool = False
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


def _environment(endpoint: str, home: Path) -> dict[str, str]:
    keys = {"AWS_ACCESS_KEY_ID": server.ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": server.SECRET_KEY}
    place = {"AWS_ENDPOINT_URL": endpoint, "AWS_REGION": "us-east-1"}
    return keys | place | {"AWS_EC2_METADATA_DISABLED": "true", "HOME": str(home)}


@contextmanager
def _bucket(scratch: Path, scheduler: Scheduler, backend: bucket.Backend) -> Iterator[Site]:
    """Each node has an endpoint of its own, which is how its requests are known."""
    with ExitStack() as stack:
        lock, environments = threading.Lock(), {}
        for node in NODES:
            url = stack.enter_context(bucket.endpoint(backend, partial(scheduler.wait_for_turn, node), lock))
            environments[node] = _environment(url, scratch)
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
def two_mounts(scratch: Path, scheduler: Scheduler, is_cached: bool = False) -> Iterator[Site]:
    """Each mount has locks of its own. The first writer is alone on one of them."""
    options = [] if is_cached else ["stat_cache_expire=0", "disable_negative_cache"]
    with (
        server.serve(scratch) as running,
        mounts.s3fs(running, scratch / "one", *options) as one,
        mounts.s3fs(running, scratch / "other", *options) as other,
    ):
        site = Site(dict.fromkeys(NODES, str(other)) | {NODES[0]: str(one)}, {}, scratch, is_cached=is_cached)
        if is_cached:
            site.tops["judge"] = f"s3://{server.BUCKET}"
            site.environments["judge"] = _environment(running.options["endpoint"], scratch)
        yield site


two_mounts_with_caches = partial(two_mounts, is_cached=True)
