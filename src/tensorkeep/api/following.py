"""An evaluator beside a run."""

from collections.abc import Iterator
from datetime import timedelta

from tensorkeep.api.checkpoint import Checkpoint
from tensorkeep.api.listing import StorageOptions
from tensorkeep.session import schedule
from tensorkeep.session.following import Follower
from tensorkeep.session.reader import CheckpointReader
from tensorkeep.session.schemes import place_at
from tensorkeep.storage.place import Location, Place, Placed


class _Followed(Checkpoint, Placed):
    """Passed as a path, it leads to its own files, and not to what its folder holds by then."""

    def __init__(self, reader: CheckpointReader, root: Place) -> None:
        super().__init__(reader)
        self.place = root.through(reader.path, reader.store)


def follow(
    root: Location, *, timeout: float | str | timedelta | None = None, storage_options: StorageOptions = None
) -> Iterator[Checkpoint]:
    """Yield the newest checkpoint of a root, and then each newer one as it is committed.

    A loop that is slower than the run skips to the newest. The order is that of the commits, so a step comes again if
    the run saves it again, and the steps go down after a rollback. A checkpoint with NaN is yielded like any other.
    One with a damaged manifest or a missing file is passed over, with a warning. It sees the checkpoints that
    `tk.checkpoints` lists, so also those that an integration names, but not those of other tools.

    On a local disk, and on a peer that serves one, the checkpoint in hand stays readable though the run prunes it. That
    lasts until the loop asks for the next one. Pass the `Checkpoint` itself to `tk.restore`, `tk.load` or `tk.export`,
    since its `path` leads only to the folder. In a bucket, on NFS and in another process nothing holds it, and reading
    one that has been pruned raises `CorruptError`.

    A `tk.restore` without an optimizer is taken for an evaluation. What matters only to training, such as frozen
    parameters or a narrower dtype, is then listed in `inexact` without a warning.

    Each process follows on its own, so two ranks may get different checkpoints. Follow on one rank, and either restore
    with `group="self"` or send the others the `path`.

    Args:
        root: The folder or URL that a run saves to. It need not exist yet.
        timeout: End the loop after this long with nothing new: seconds, a duration such as `"30min"`, or a
            `timedelta`. The time in the loop's body does not count. By default the loop never ends.
        storage_options: Settings of the object store or peer, if `root` is a URL.

    Returns:
        An iterator of `Checkpoint`s. It looks at the root more seldom the longer it waits, down to every 5 seconds, or
        every minute if the root is slow to list.

    Raises:
        ValueError: `timeout` is not understood.
        StorageError: The store cannot be read at the first look, or when `timeout` has passed. In between, a failure
            gets a warning and is tried again.

    Examples:
        >>> for checkpoint in tk.follow("runs/gpt2", timeout="2h"):
        ...     tk.restore({"model": model}, checkpoint)
        ...     print(checkpoint.step, evaluate(model))
    """
    place = place_at(root, storage_options)
    return (_Followed(reader, place) for reader in Follower(place.store, schedule.patience(timeout)))
