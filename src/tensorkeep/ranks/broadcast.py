"""What all ranks must hear, as one numbered row of keys in the store: replies, failures and deaths.

The store can wait for one key, but not for one of several. With a single row, a rank waits for the next key whatever it
will hold, and so it makes two requests for each notice, however long it waits.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec

from tensorkeep.ranks.client import Client, rest_keys
from tensorkeep.ranks.generation import Generation

# Notices that nobody here has asked for are forgotten after this many more.
_MOST_KEPT = 1024


class _Notice(msgspec.Struct, array_like=True):
    topic: str
    data: bytes
    # The number of further parts of `data`.
    rest: int = 0
    # The rank whose death or return this tells of, in place of a topic. `data` is empty for a return.
    rank: int | None = None


_NOTHING = msgspec.msgpack.encode(_Notice("", b""))


class Broadcast:
    """One rank's view. Any thread may use it, once the generation is known.

    A thread reads for as long as someone listens. Each wait ends with a notice, if need be the waiter's own failure, so
    an idle rank has no thread inside the store.
    """

    def __init__(self, client: Client, generation: Generation) -> None:
        self._client, self._generation = client, generation
        # The first notice on each topic.
        self.heard: dict[str, bytes] = {}
        # By rank: what is said of it.
        self.dead: dict[int, str] = {}
        # What has ended the last reading.
        self.error: Exception | None = None
        # How many notices have been read, and how many the leader has deleted.
        self.position = self._deleted = 0
        self._listeners: list[Callable[[], object]] = []
        self._is_reading = False
        # A position and its notice, which a post has come across.
        self._glimpsed: tuple[int, bytes] = (-1, b"")
        # The leader's: by position, the keys of further parts.
        self._rests: dict[int, list[str]] = {}

    def _key(self, name: int | str) -> str:
        return f"{self._generation.prefix}/notice/{name}"

    @contextmanager
    def listening(self, has_enough: Callable[[], object]) -> Iterator[None]:
        with self._client.changed:
            self._listeners.append(has_enough)
            if not self._is_reading and not has_enough():
                self._client.start(self._read)
                self._is_reading, self.error = True, None
        try:
            yield
        finally:
            with self._client.changed:
                self._listeners.remove(has_enough)

    def _read(self) -> None:
        client = self._client
        while True:
            notice = error = None
            try:
                notice = self._fetch()
            except Exception as raised:
                error = raised
            with client.changed:
                if notice:
                    self._take(notice)
                client.changed.notify_all()
                if error or all(has_enough() for has_enough in self._listeners):
                    self._is_reading, self.error = False, error
                    return

    def _fetch(self) -> _Notice:
        with self._client.changed:
            position, data = self._glimpsed
        if position != self.position:
            self._client.await_key(self._key(self.position), _NOTHING)
            data = self._client.peek(self._key(self.position)) or b""
        notice = msgspec.msgpack.decode(data, type=_Notice)
        notice.data = self._client.join_rest(self._key(notice.topic), notice.data, notice.rest)
        return notice

    def _take(self, notice: _Notice) -> None:
        if notice.rank is None:
            self.heard.setdefault(notice.topic, notice.data)
            if len(self.heard) > _MOST_KEPT:
                del self.heard[next(iter(self.heard))]
        elif notice.data:
            self.dead[notice.rank] = notice.data.decode()
        else:
            self.dead.pop(notice.rank, None)
        if notice.rest:
            self._rests[self.position] = rest_keys(self._key(notice.topic), notice.rest)
        self.position += 1

    def take(self, topic: str) -> bytes:
        with self._client.changed:
            return self.heard.pop(topic)

    def post(self, topic: str, data: bytes) -> None:
        """Unless another rank has been quicker with this topic. Blocks until this rank has heard either."""
        notice = _Notice(topic, *self._client.put_rest(self._key(topic), data))
        while topic not in self.heard:
            self._offer(notice)

    def post_fate(self, rank: int, fate: Callable[[], str]) -> None:
        """Make the others believe `fate()`, which is empty for a rank that lives, and may change meanwhile."""
        self.catch_up()
        while (text := fate()) != self.dead.get(rank, ""):
            self._offer(_Notice("", text.encode(), rank=rank))

    def _offer(self, notice: _Notice) -> None:
        """It takes the next position, unless another notice has. A rank that dies here leaves no gap in the row."""
        key = self._key(position := self.position)
        self._pass(position, self._client.offer(key, msgspec.msgpack.encode(notice)))

    def catch_up(self) -> None:
        """Read all that has been posted so far."""
        while True:
            key = self._key(position := self.position)
            if self._client.store.check([key]) and (data := self._client.peek(key)):
                self._pass(position, data)
            elif position == self.position:
                return

    def _pass(self, position: int, data: bytes) -> None:
        """Block until the notice at `position`, which is `data`, has been read."""
        self._glimpsed = position, data
        with self.listening(lambda: self.position > position):
            self._client.wait(lambda: self.position > position or self.error, float("inf"))
            if self.position <= position and self.error:
                raise self.error

    def delete_before(self, position: int) -> None:
        """For the leader, once all ranks have read that far."""
        with self._client.changed:
            old, self._deleted = range(self._deleted, position), max(self._deleted, position)
        for number in old:
            for key in [self._key(number), *self._rests.pop(number, ())]:
                self._client.store.delete_key(key)
