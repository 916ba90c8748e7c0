"""A store that is a prefix in a bucket."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from obstore.exceptions import AlreadyExistsError, GenericError, PreconditionError

from tensorkeep.errors import CheckpointError, CorruptError, StorageError
from tensorkeep.format.manifest import draft_name
from tensorkeep.runtime import threads
from tensorkeep.runtime.log import logger
from tensorkeep.storage.objects import upload
from tensorkeep.storage.objects.bucket import Bucket, Client
from tensorkeep.storage.objects.failures import diagnose
from tensorkeep.storage.store import Listing, Readable, Stat

if TYPE_CHECKING:
    from obstore import ListResult, ObjectMeta, UpdateVersion

# The most that S3 copies in one request.
COPY_LIMIT = 5 * 10**9
# The most objects in one request to delete. Google has no such request, and obstore sends ten at a time.
_BATCH = {"s3": 1000, "az": 256, "gs": 1000}


@dataclass
class ObjectReader:
    bucket: Bucket
    key: str
    size: int
    stamp: str | None

    def read(self, offset: int, length: int, scratch: memoryview) -> memoryview:
        length = min(length, self.size - offset)
        if length <= 0:
            return scratch[:0]
        bucket, key = self.bucket, self.key
        return memoryview(
            bucket.request("read", key, lambda: bucket.client.get_range(key, start=offset, length=length))
        )

    def read_cached(self, offset: int, into: memoryview) -> bool:
        return False

    def close(self) -> None:
        """No connection belongs to one file."""


@dataclass(frozen=True)
class ObjectStore:
    """A `Committable` without a lock: a commit is a conditional put."""

    bucket: Bucket
    prefix: str
    has_lock = False
    # One connection to a provider is far slower than the machine's network.
    threads = 12
    request = 1 << 23

    @property
    def location(self) -> str:
        return f"{self.bucket.url}/{self.prefix}".removesuffix("/")

    def child(self, name: str) -> "ObjectStore":
        return ObjectStore(self.bucket, self.key(name))

    def list(self) -> Listing:
        found = self._list()
        start = self.key("")

        def names(keys: Iterable[str]) -> list[str]:
            # Consoles mark a folder with an empty object, which is listed under the folder's own name.
            return [key.removeprefix(start) for key in keys if key.startswith(start)]

        listing = Listing(names(meta["path"] for meta in found["objects"]), names(found["common_prefixes"]))
        if not any(listing):
            self._require_object_store()
        return listing

    def stat(self) -> dict[str, Stat]:
        found = self._list()
        start = self.key("")
        return {
            meta["path"].removeprefix(start): Stat(meta["size"], meta["last_modified"].timestamp())
            for meta in found["objects"]
            if meta["path"].startswith(start)
        }

    def open(self, name: str) -> ObjectReader:
        key = self.key(name)
        meta = self.bucket.request("read", key, partial(self.bucket.head, key))
        return ObjectReader(self.bucket, key, meta["size"], meta["e_tag"])

    def reopen(self, name: str, size: int) -> ObjectReader:
        return ObjectReader(self.bucket, self.key(name), size, None)

    def get(self, name: str, limit: int) -> bytes:
        key = self.key(name)

        def send() -> bytes:
            reply = self.bucket.client.get(key)
            if (size := reply.meta["size"]) > limit:
                raise CorruptError(f"{self.location}/{name} has {size} bytes, over the limit of {limit}")
            return bytes(reply.bytes())

        return self.bucket.request("read", key, send)

    def create(self, name: str, size: int) -> upload.Upload:
        return upload.Upload(self.bucket, self.key(name), size)

    def put(self, name: str, data: bytes) -> None:
        upload.put(self.bucket, self.key(name), data)

    def announce(self, name: str, data: bytes) -> None:
        self.put(name, data)

    def share(self, name: str, source: Readable, source_name: str) -> bool:
        # Azure answers before its copy is done.
        if not isinstance(source, ObjectStore) or self.bucket.scheme == "az":
            return False
        if (source.bucket.url, source.bucket.settings) != (self.bucket.url, self.bucket.settings):
            return False
        key = self.key(name)
        try:
            if source.open(source_name).size > COPY_LIMIT:
                return False
            send = partial(self.bucket.uploader.copy, source.key(source_name), key)
            self.bucket.request("copy to", key, send, again=lambda: False)
        except CheckpointError:
            return False
        return True

    def sync(self, name: str | None = None) -> None:
        """An object is durable, and listed, once its upload is answered."""

    def commit(self, name: str, data: bytes, *, attempt: str, replaces: bytes | None) -> None:
        key = self.key(name)
        look_first = replaces is not None

        def send() -> bytes | None:
            """Returns what the object holds afterwards. A try that seemed to fail may have gone through."""
            nonlocal look_first
            held, version = self._current(key) if look_first else (None, None)
            look_first = True
            if held != replaces:
                return held
            try:
                self.bucket.client.put(key, data, mode="create" if version is None else version)
            except (AlreadyExistsError, PreconditionError):
                if (held := self._current(key)[0]) == replaces:
                    raise GenericError("another write to it was under way") from None
                return held
            except Exception as error:
                if not diagnose(error, ()).unsupported:
                    raise
                return self._put_unconditionally(key, data, replaces)
            return data

        if self.bucket.request("write", key, send) != data:
            raise StorageError(
                f"Another writer has changed {self.location}/{name}. A root takes one writer: stop the "
                "other process, or save somewhere else."
            )
        # The commit stands, and a draft that stays goes with its checkpoint.
        with suppress(CheckpointError):
            self.delete([draft_name(attempt)])

    def _put_unconditionally(self, key: str, data: bytes, replaces: bytes | None) -> bytes | None:
        """Looks before and after, which leaves two writers the same gap as a mount without locks does."""
        if (held := self._current(key)[0]) != replaces:
            return held
        logger.info("%s takes no conditional puts, so %s is written with a plain one.", self.bucket.url, key)
        self.bucket.client.put(key, data, use_multipart=False)
        return self._current(key)[0]

    def delete(self, names: Iterable[str]) -> None:
        keys, count = [self.key(name) for name in names], _BATCH[self.bucket.scheme]
        for batch in (keys[start : start + count] for start in range(0, len(keys), count)):
            if not self.bucket.request("delete", batch[0], partial(self._delete_batch, batch)):
                one = partial(self._delete_one, self.bucket.without_bulk_delete())
                threads.run_all("delete", min(self.threads, len(batch)), batch, one)

    def _delete_batch(self, keys: Sequence[str]) -> bool:
        """False if the server has no such call, or has stopped at an object that was gone already."""
        try:
            self.bucket.client.delete(keys)
        except Exception as error:
            failure = diagnose(error, ())
            if not (failure.missing or failure.unsupported):
                raise
            return failure.missing and len(keys) == 1
        return True

    def _delete_one(self, client: Client, key: str) -> None:
        def send() -> None:
            try:
                client.delete(key)
            except FileNotFoundError as error:
                if not diagnose(error, ()).missing:
                    raise

        self.bucket.request("delete", key, send)

    def remove(self) -> None:
        """A prefix is gone with its last object."""

    def lock(self) -> Callable[[], None]:
        """There is no lock to take: a second writer is found by its commits."""
        return lambda: None

    def is_exclusive(self) -> bool:
        return False

    def key(self, name: str) -> str:
        return f"{self.prefix}/{name}" if self.prefix else name

    def _list(self) -> "ListResult[Sequence[ObjectMeta]]":
        return self.bucket.request(
            "list", self.prefix, lambda: self.bucket.client.list_with_delimiter(self.prefix or None)
        )

    def _current(self, key: str) -> "tuple[bytes | None, UpdateVersion | None]":
        try:
            reply = self.bucket.client.get(key)
        except FileNotFoundError:
            return None, None
        version: UpdateVersion = {}
        if e_tag := reply.meta["e_tag"]:
            version["e_tag"] = e_tag
        if generation := reply.meta["version"]:
            version["version"] = generation
        return bytes(reply.bytes()), version

    def _require_object_store(self) -> None:
        """Any web page parses as an empty listing, which would pass for a run that has yet to start."""
        key = self.key(secrets.token_hex(8))
        try:
            self.bucket.request("check", key, lambda: self.bucket.client.head(key), again=lambda: False)
        except StorageError:
            return
        raise StorageError(
            f"Cannot list {self.location}: the server gives the same answer for any name, so it is no "
            "object store. Check the endpoint: it may be a web console or a proxy's sign-in page."
        )
