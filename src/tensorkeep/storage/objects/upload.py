"""A file that is written by several threads, as one object."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial

from tensorkeep.errors import StorageError
from tensorkeep.runtime import threads
from tensorkeep.runtime.log import size_text
from tensorkeep.storage.objects import s3
from tensorkeep.storage.objects.bucket import Bucket

# S3 takes up to 10,000 parts of 5 MiB to 5 GiB. Google's limits are the same, and Azure's are wider.
MOST_PARTS = 10_000
LARGEST_OBJECT = 5 << 40
_PART = 8 << 20
_PARTS_IN_FLIGHT = 8
_ABORT_WAIT = 10
# Any link carries this much in less time than counts as a stall.
_SMALL = 1 << 18


def part_size(size: int) -> int:
    """Bytes in each part but the last: whole MiB, and no more than the count of parts calls for."""
    return max(_PART, -(-size // (MOST_PARTS << 20)) << 20)


class Upload:
    """The `Writer` of an object. Parts are cut in order, so a thread of its own takes the writers' blocks."""

    def __init__(self, bucket: Bucket, key: str, size: int) -> None:
        self._bucket, self._key, self._size = bucket, key, size
        self._location = f"{bucket.url}/{key}"
        if size > LARGEST_OBJECT:
            raise StorageError(
                f"Cannot write {self._location}: {size_text(size)} is over the limit of 5 TiB for one "
                "object. Shard the tensor."
            )
        self._changed = threading.Condition()
        self._waiting: bytes | None = None
        self._written = 0
        self._taken = 0
        self._finishing = False
        self._error: BaseException | None = None
        # `finish` and `abort` wait for it. A file that gets neither must not hold up the process's exit.
        self._thread = threads.thread("upload", self._run, daemon=True)

    def write(self, offset: int, block: memoryview) -> None:
        if not block.nbytes:
            return
        with self._changed:
            self._changed.wait_for(lambda: self._error or (offset == self._written and self._waiting is None))
            if self._error:
                raise self._error
            # A part is held until the server has it, and the caller wants its memory back now.
            self._waiting = bytes(block)
            self._written += block.nbytes
            self._wake()

    def finish(self, size: int | None = None) -> None:
        with self._changed:
            self._size = self._size if size is None else size
            if self._written != self._size:
                self._fail(f"it was given {self._written} of its {self._size} bytes")
            self._finishing = True
            self._wake()
        if self._thread.ident:
            self._thread.join()
        if self._error:
            raise self._error

    def abort(self) -> None:
        with self._changed:
            self._fail("the upload was given up")
        if self._thread.ident:
            # Long enough to tell the server to drop the parts, unless it is not listening anyway.
            self._thread.join(_ABORT_WAIT)

    def _wake(self) -> None:
        if not self._thread.ident and not self._error:
            self._thread.start()
        self._changed.notify_all()

    def _fail(self, reason: str) -> None:
        self._error = self._error or StorageError(f"Cannot write {self._location}: {reason}.")
        self._changed.notify_all()

    def _blocks(self) -> Iterator[bytes]:
        """The file's bytes. An exception from here aborts the upload."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._error or self._waiting or self._finishing)
                if self._error:
                    raise self._error
                block, self._waiting = self._waiting, None
                self._changed.notify_all()
            if block is None:
                return
            self._taken += len(block)
            yield block

    def _run(self) -> None:
        try:
            if self._size <= _PART:
                put(self._bucket, self._key, b"".join(self._blocks()), self._is_wanted)
            else:
                self._send_parts()
        except BaseException as error:
            self._stop(error)

    def _stop(self, error: BaseException | None) -> None:
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()

    def _is_wanted(self) -> bool:
        return not self._error

    def _send_parts(self) -> None:
        bucket, key, part = self._bucket, self._key, part_size(self._size)
        try:
            if connection := _connect(bucket, key, lambda: True):
                with closing(connection):
                    self._send_to_s3(connection, part)
            else:
                bucket.request(
                    "write",
                    key,
                    lambda: bucket.uploader.put(key, self._blocks(), chunk_size=part, max_concurrency=_PARTS_IN_FLIGHT),
                    again=lambda: not self._taken and not self._error,
                )
        except StorageError:
            if not self._arrived():
                raise

    def _send_to_s3(self, control: s3.Connection, size: int) -> None:
        request = partial(self._bucket.request, "write", self._key, again=self._is_wanted)
        upload, tags = request(control.start_upload), dict[int, str]()
        connections = [control.another(self._is_wanted) for _ in range(_PARTS_IN_FLIGHT)]
        idle = list(connections)

        def send(part: tuple[int, s3.Body]) -> None:
            connection = idle.pop()
            tags[part[0]] = request(partial(connection.send_part, upload, *part))
            idle.append(connection)

        # The server hangs up on a connection that is idle for long.
        control.close()
        try:
            group: threads.ThreadGroup = threads.ThreadGroup(lambda: self._stop(group.error))
            count = min(_PARTS_IN_FLIGHT, -(-self._size // size))
            group.start("part", count, enumerate(_parts(self._blocks(), size), 1), send).join()
            if group.error:
                raise group.error
            request(partial(control.complete_upload, upload, tags))
        except BaseException:
            with suppress(StorageError):
                tries = iter(range(2))
                abort = partial(control.abort_upload, upload)
                self._bucket.request("abort", self._key, abort, again=lambda: next(tries, None) is not None)
            raise
        finally:
            for connection in connections:
                connection.close()

    def _arrived(self) -> bool:
        """Whether only the last reply was lost. Nobody else writes under this name."""
        if self._finishing and not self._error:
            with suppress(StorageError):
                meta = self._bucket.request("check", self._key, partial(self._bucket.head, self._key))
                return meta["size"] == self._size
        return False


def _parts(blocks: Iterable[bytes], size: int) -> Iterator[s3.Body]:
    """The blocks' bytes, cut anew without a copy. An empty file has one empty part."""
    part: list[memoryview] = []
    room, is_first = size, True
    for data in blocks:
        block = memoryview(data)
        while block:
            part.append(block[:room])
            block, room = block[room:], room - len(part[-1])
            if not room:
                yield part
                part, room, is_first = [], size, False
    if part or is_first:
        yield part


def _connect(bucket: Bucket, key: str, is_wanted: Callable[[], bool]) -> s3.Connection | None:
    """`None` where only obstore can upload."""
    if bucket.signer is None:
        return None
    connection = s3.Connection(lambda: bucket.client, key, bucket.signer, bucket.settings, is_wanted)
    return connection if bucket.request("write", key, connection.is_possible) else None


def put(bucket: Bucket, key: str, data: bytes, is_wanted: Callable[[], bool] = lambda: True) -> None:
    """Write an object in one request."""
    request = partial(bucket.request, "write", key, again=is_wanted)
    if len(data) <= _SMALL:
        request(lambda: bucket.client.put(key, data, use_multipart=False))
    elif connection := _connect(bucket, key, is_wanted):
        with closing(connection):
            request(partial(connection.put, data))
    else:
        request(lambda: bucket.uploader.put(key, data, use_multipart=False))
