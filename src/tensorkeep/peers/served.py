"""A root as `tensorkeep serve` shows it: its committed checkpoints, and nothing else."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tensorkeep.errors import CorruptError, NotFoundError
from tensorkeep.format import manifest
from tensorkeep.peers import lossy
from tensorkeep.peers.files import file_calls, folder_of
from tensorkeep.peers.leases import Leases
from tensorkeep.peers.server import Server, plain
from tensorkeep.run import history
from tensorkeep.run.open_files import files_of
from tensorkeep.runtime import descriptors
from tensorkeep.storage.store import Readable

# How many of the newest manifests each listing reads again.
_ALWAYS_READ = 8


class RootServer:
    """Serves `root`, on the threads of a `Server`, until it is closed.

    A pruned checkpoint stays readable while reads are under `lease` seconds apart.
    """

    def __init__(
        self,
        root: Readable,
        host: str,
        port: int,
        *,
        lease: float,
        token: str | None = None,
        tls: tuple[bytes, bytes] | None = None,
    ) -> None:
        self._root = root
        # What the last listing has found.
        self._records: list[history.Record] = []
        # The checkpoints of other names that the root has been seen to have.
        self._named: set[str | None] = set()
        # A file takes two descriptors, and the next lease and the connections need some too.
        self._leases = Leases(lease, descriptors.limit() // 4)
        methods = file_calls(self._lend)
        methods.update(list=self._list, tensors=self._tensors)
        try:
            self._server = Server(methods, host, port, token, tls)
        except BaseException:
            self._leases.close()
            raise
        self.url = f"tk://{self._server.target}"

    def close(self) -> None:
        self._server.stop()
        self._leases.close()

    @contextmanager
    def _lend(self, folder: str | None, name: str) -> Iterator[Readable]:
        store = self._folder(folder)
        if attempt := manifest.attempt_of(name):
            with self._leases.hold(store, attempt) as opened:
                yield opened
        elif name == manifest.NAME and _files(store):
            yield store
        else:
            raise NotFoundError("There is no such file in a committed checkpoint.")

    def _list(self, folder: str | None) -> Iterable[bytes]:
        try:
            store = self._folder(folder)
        except NotFoundError:
            return plain(([], []))
        if (files := _files(store)) or folder:
            return plain((files, []))
        return plain(([], self._checkpoints()))

    def _checkpoints(self) -> list[str | None]:
        # A follower lists again and again. Only names are sent, and a reader copes with one whose checkpoint has gone.
        known = self._records[:-_ALWAYS_READ]
        if (found := history.scan(self._root, [r for r in known if r.folder not in self._named])).is_blank:
            found = history.of_any_name(self._root, known)
        names = [*(record.folder for record in found.records), *found.damaged]
        self._named.update(name for name in names if history.step_of(name or "") is None)
        self._records = found.records
        return names

    def _folder(self, name: str | None) -> Readable:
        """A name that is not numbered leads somewhere only if the root has listed it."""
        if name and history.step_of(name) is None and (name in self._named or name in self._checkpoints()):
            return self._root.child(name)
        return folder_of(self._root, name)

    def _tensors(
        self, folder: str | None, attempt: str, codec: str, requests: list[lossy.BoxRequest]
    ) -> Iterator[bytes]:
        with self._leases.hold(self._folder(folder), attempt) as opened:
            yield from lossy.answer(opened.fill, codec, requests)


def _files(store: Readable) -> list[str]:
    """Those of the checkpoint in `store`. A damaged manifest is shown, so that it is not taken for no checkpoint."""
    try:
        attempt = history.read_manifest(store).attempt
    except NotFoundError:
        return []
    except CorruptError:
        # Without files of ours beside it, it is the user's own.
        ours = [name for name in store.list().files if manifest.attempt_of(name)]
        return [manifest.NAME, *ours] if ours else []
    return [manifest.NAME, *files_of(store.list().files, attempt)]
