"""The writing half of a `Store` that refuses every change but those that it defines itself."""

from collections.abc import Callable, Iterable
from typing import NoReturn

from tensorkeep.errors import StorageError
from tensorkeep.peers.protocol import LARGEST_READ
from tensorkeep.storage.store import Store, Writer


class ReadOnly:
    location: str
    has_lock = True
    threads = 4
    request = LARGEST_READ

    def _refuse(self) -> NoReturn:
        raise StorageError(f"{self.location} is served read-only. Save, copy or prune where its files are.")

    def create(self, name: str, size: int) -> Writer:
        self._refuse()

    def put(self, name: str, data: bytes) -> None:
        self._refuse()

    def share(self, name: str, source: Store, source_name: str) -> bool:
        return False

    def adopt(self, name: str) -> None:
        self._refuse()

    def sync(self) -> None:
        self._refuse()

    def commit(self, name: str, data: bytes, *, attempt: str, replaces: bytes | None) -> None:
        self._refuse()

    def delete(self, names: Iterable[str]) -> None:
        self._refuse()

    def remove(self) -> None:
        self._refuse()

    def lock(self) -> Callable[[], None]:
        self._refuse()
