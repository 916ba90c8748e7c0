"""How ranks agree: through the rendezvous store, never the training process group, and never for ever."""

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any, Self, TypeVar

import msgspec
import torch.distributed as dist

from tensorkeep import errors
from tensorkeep.errors import RankError
from tensorkeep.ranks.client import rest_keys
from tensorkeep.ranks.connection import SILENT, Connection
from tensorkeep.ranks.liveness import ENDED
from tensorkeep.runtime import interrupts, log

Message = TypeVar("Message")
Reply = TypeVar("Reply")

WARN_AFTER = 30.0
# A rank that cannot be reached fails only a round that has waited this long. It may be back before that is known.
UNREACHABLE_AFTER = 10.0
# How long the leader stays for the others to hear the outcome: its process may host the store.
_LINGER = 5.0
# How long ranks wait for each other to leave `save`, if they are few enough to share a node.
_CATCH_UP, _MOST_ON_A_NODE = 0.2, 16
# How long after the deadline for the other ranks the store itself is given up on.
_GRACE = 10.0
# About this many ranks look up who is late, which takes all ranks' messages. The rest hear it from them.
_WITNESSES = 16


class _Letter(msgspec.Struct, array_like=True, gc=False):
    """A rank's message, as it is appended to the round's inbox."""

    rank: int
    purpose: str
    data: bytes
    # The number of further parts of `data`.
    rest: int


class _Failure(msgspec.Struct):
    text: str
    kind: str = ""
    # The ranks that were waited for in vain, and whether they never came to the exchange at all.
    missing: list[int] = []
    never_came: bool = False
    declined: bool = False


@functools.cache
def _error_type(kind: str) -> type[RankError]:
    """Another rank's error is a `RankError` here, and also what it was there."""
    original = getattr(errors, kind, RankError)
    if issubclass(RankError, original):
        return RankError

    def reduce(error: RankError) -> tuple[Any, ...]:
        # Pickle would look the class up by its name, and find the original.
        return _relayed, (kind, *error.args), vars(error)

    return type(kind, (original, RankError), {"__module__": errors.__name__, "__reduce__": reduce})


def _relayed(kind: str, *args: object) -> RankError:
    return _error_type(kind)(*args)


def patience(timeout: float) -> float:
    """How long the store may take to answer."""
    return timeout + min(timeout, _GRACE)


def lost(purpose: str, error: BaseException) -> RankError:
    return RankError(
        f"The rendezvous store was lost during {purpose}. Its host, rank 0 or the launcher, "
        f"has probably ended or hangs: {str(error).splitlines()[0]}"
    )


class Exchange:
    """The rounds of messages of one save or restore, seen from one rank. One thread uses it at a time.

    In a round each rank appends its message to an inbox and counts itself, and the last one wakes the leader. The
    reply is a broadcast. So is a failure: what any rank raises inside an exchange, every rank raises.

    `renumber` gives the next exchange's name, for a rank that comes to one which the others have given up.
    One that `is_patient` waits for its whole timeout for a rank that cannot be reached.
    """

    def __init__(
        self,
        purpose: str,
        rank: int,
        members: tuple[int, ...],
        connection: Connection | None,
        name: str,
        timeout: float,
        renumber: Callable[[], str] | None = None,
        is_patient: bool = False,
    ) -> None:
        self.rank, self.size, self.members = rank, len(members), members
        self._purpose, self._timeout = purpose, timeout
        self._way, self._name, self._renumber = connection, name, renumber
        self._unreachable_after = math.inf if is_patient else UNREACHABLE_AFTER
        self._round = 0
        self._is_cut_off = False
        self._failure: _Failure | None = None
        # The keys that this rank deletes at the end, and among them those that others may still ask for.
        self._keys: list[str] = []
        self._published: list[str] = []
        # The leader's: how many notices every rank has read once it has the last reply.
        self._replied = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.leave(error)

    @property
    def _connection(self) -> Connection:
        assert self._way is not None
        return self._way

    @property
    def _store(self) -> Any:
        return self._connection.client.store

    def _topic(self, name: object) -> str:
        return f"{self._name}/{name}"

    def _key(self, *names: object) -> str:
        return "/".join(map(str, [self._connection.generation.prefix, self._name, *names]))

    def _in_time(self, work: Callable[[], Reply]) -> Reply:
        if self._is_cut_off:
            raise dist.DistNetworkError(SILENT)
        try:
            return self._connection.call(work, patience(self._timeout), self._unreachable_after)
        except dist.DistError:
            self._is_cut_off = True
            raise

    @interrupts.held()
    def ask(
        self, message: Message, decide: Callable[[list[Message]], Reply], kinds: tuple[Any, Any] = (Any, Any)
    ) -> Reply:
        """Every rank sends a message, the leader decides, and every rank gets the reply.

        `kinds` are the types of message and reply, where they are more than plain lists and scalars.
        """
        if self._way is None:
            return decide([message])
        self._round += 1
        try:
            while True:
                try:
                    self._meet()
                    return self._follow(message, kinds[1]) if self.rank else self._lead(message, decide, kinds[0])
                except RankError:
                    if not self._skip_if_missed():
                        raise
        except dist.DistError as error:
            raise lost(self._purpose, error) from None

    def _skip_if_missed(self) -> bool:
        """Go on to the next exchange if the others gave up on this one because this rank did not come."""
        failure = self._failure
        if not (
            self._renumber and self._round <= 1 and failure and failure.never_came and self.rank in failure.missing
        ):
            return False
        self._name, self._failure, self._keys = self._renumber(), None, []
        return True

    def _meet(self) -> None:
        """Before the leader has named the generation, no key can be."""
        start, connection = time.monotonic(), self._connection
        if not connection.wait_for_generation(min(self._timeout, WARN_AFTER)):
            if self._timeout > WARN_AFTER:
                self._warn([0], WARN_AFTER)
            if not connection.wait_for_generation(max(start + self._timeout - time.monotonic(), 0)):
                self._fail(self._timed_out([0] if self.rank else []))

    def _follow(self, message: object, kind: Any) -> Any:
        data, broadcast, topic = msgspec.msgpack.encode(message), self._connection.broadcast, self._topic(self._round)
        self._in_time(lambda: self._send(data))
        self._wait(lambda: topic in broadcast.heard)
        self._begin_watching()
        return msgspec.msgpack.decode(broadcast.take(topic), type=kind)

    def _send(self, data: bytes) -> None:
        client = self._connection.client
        first, rest = client.put_rest(self._key(self._round, self.rank), data)
        letter = msgspec.msgpack.encode(_Letter(self.rank, self._purpose, first, rest))
        self._store.append(self._key(self._round, "inbox"), len(letter).to_bytes(4) + letter)
        if self._store.add(self._key(self._round, "count"), 1) == self.size:
            client.wake(self._key(self._round, "full"))

    def _lead(self, message: Message, decide: Callable[[list[Message]], Reply], kind: Any) -> Reply:
        broadcast, topic = self._connection.broadcast, self._topic(self._round)
        reply = decide([message, *map(msgspec.msgpack.Decoder(kind).decode, self._gather())])
        data, self._replied = msgspec.msgpack.encode(reply), broadcast.position + 1
        self._in_time(lambda: broadcast.post(topic, data))
        broadcast.take(topic)
        return reply

    def _gather(self) -> list[bytes]:
        client, full = self._connection.client, self._key(self._round, "full")
        self._keys += [full, self._key(self._round, "inbox"), self._key(self._round, "count")]
        if self._round == 1:
            # The inbox of an exchange that the others have given up may be full.
            self._in_time(self._connection.broadcast.catch_up)
            if self._heard_failure():
                self._fail(None)
        self._in_time(lambda: self._send(b""))
        filled = client.start(lambda: client.await_key(full, b""))
        try:
            self._wait(filled.done)
        finally:
            if not filled.done():
                client.start(lambda: client.wake(full))
        filled.result()
        self._begin_watching()
        return self._in_time(self._open_letters)

    def _begin_watching(self) -> None:
        if not self._connection.is_watching:
            self._in_time(self._connection.begin_watching)

    def _letters(self) -> list[_Letter]:
        inbox = memoryview(self._connection.client.peek(self._key(self._round, "inbox")) or b"")
        decode, letters, at = msgspec.msgpack.Decoder(_Letter).decode, [], 0
        while at < len(inbox):
            start, at = at + 4, at + 4 + int.from_bytes(inbox[at : at + 4])
            letters.append(decode(inbox[start:at]))
        return sorted(letters, key=lambda letter: letter.rank)

    def _open_letters(self) -> list[bytes]:
        found, letters = [], self._letters()
        if [letter.rank for letter in letters] != list(range(self.size)):
            raise RankError(f"Two processes take part in {self._purpose} as one rank. Stop those of the last start.")
        for rank, letter in enumerate(letters):
            if letter.purpose != self._purpose:
                raise RankError(
                    f"{self._names([rank])} is in {letter.purpose} while {self._names([0])} is in {self._purpose}. "
                    "Every rank must make the same calls in the same order."
                )
            if letter.rest:
                self._keys += rest_keys(key := self._key(self._round, rank), letter.rest)
                letter.data = self._connection.client.join_rest(key, letter.data, letter.rest)
            found.append(letter.data)
        return found[1:]

    def _wait(self, is_ready: Callable[[], bool]) -> None:
        """Makes no request while nothing happens."""
        connection, broadcast, failed = self._connection, self._connection.broadcast, self._topic("failed")
        is_witness = self.rank % -(-self.size // _WITNESSES) == 0
        start, has_warned = time.monotonic(), not is_witness
        deadline = start + self._timeout + (0 if is_witness else min(self._timeout, _GRACE))

        def dead() -> dict[int, str]:
            is_patient = time.monotonic() < start + self._unreachable_after
            return {rank: fate for rank, fate in connection.dead.items() if fate == ENDED or not is_patient}

        def has_news() -> object:
            return is_ready() or failed in broadcast.heard or dead()

        while True:
            now, alarms = time.monotonic(), [start + self._unreachable_after, *[start + WARN_AFTER] * (not has_warned)]
            until = min([deadline, *(alarm for alarm in alarms if alarm > now)])
            with broadcast.listening(has_news):
                connection.client.wait(lambda: has_news() or broadcast.error, max(until - now, 0))
            if dead() and not is_ready():
                # A rank may have ended after it had the reply, and one that could not be reached may be back.
                self._in_time(broadcast.catch_up)
            if is_ready():
                return
            if failed in broadcast.heard:
                self._fail(None)
            if fates := dead():
                self._fail(self._died(fates))
            if broadcast.error:
                raise broadcast.error
            if time.monotonic() >= deadline:
                self._fail(self._timed_out(self._in_time(self._missing)))
            if not has_warned and (waited := time.monotonic() - start) >= WARN_AFTER:
                has_warned = True
                self._warn(self._in_time(self._missing), waited)

    def _missing(self) -> list[int]:
        """Empty while the leader decides."""
        return sorted(set(range(self.size)).difference(letter.rank for letter in self._letters()))

    def _names(self, ranks: list[int]) -> str:
        return log.some([f"rank {self.members[rank]}" for rank in ranks])

    def _warn(self, missing: list[int], waited: float) -> None:
        log.warn(f"Still waiting for {self._names(missing or [0])} in {self._purpose}, after {waited:.0f} s.")

    def _timed_out(self, missing: list[int]) -> _Failure:
        text = f"No answer from {self._names(missing or [0])} within {self._timeout:g} s in {self._purpose}. "
        if never_came := self._round == 1 and bool(missing):
            text += 'Every rank must make this call; pass group="self" for one process to act alone.'
        else:
            text += "It has ended or hangs; if it is only slow, raise timeout."
        return _Failure(text, missing=missing, never_came=never_came)

    def _died(self, dead: dict[int, str]) -> _Failure:
        fates = log.some([f"rank {self.members[rank]} {fate}" for rank, fate in sorted(dead.items())])
        return _Failure(f"{fates}, so {self._purpose} cannot go on. Its log tells why.", missing=sorted(dead))

    def _fail(self, failure: _Failure | None) -> None:
        """Raise the first failure of any rank, which may be this one."""
        with suppress(dist.DistError):
            if failure:
                self._post(failure)
        self._failure = self._heard_failure() or failure
        assert self._failure is not None
        raise _relayed(self._failure.kind, self._failure.text)

    def _heard_failure(self) -> _Failure | None:
        data = self._connection.broadcast.heard.get(self._topic("failed"))
        return msgspec.msgpack.decode(data, type=_Failure) if data else None

    def _post(self, failure: _Failure) -> None:
        """The first failure is the cause, and stays."""
        connection, topic, data = self._connection, self._topic("failed"), msgspec.msgpack.encode(failure)
        if connection.wait_for_generation(min(self._timeout, _LINGER)):
            self._in_time(lambda: connection.broadcast.post(topic, data))
        else:
            connection.generation.then(lambda: connection.broadcast.post(topic, data))

    @interrupts.held()
    def decline(self) -> None:
        """Tell any rank that comes to this exchange that this one will not. Any thread may call it."""
        with suppress(dist.DistError):
            self._post(_Failure(f"{self._names([self.rank])} has stopped calling {self._purpose}", declined=True))

    @property
    def was_declined(self) -> bool:
        return self._failure is not None and self._failure.declined

    def let_others_catch_up(self) -> None:
        """Wait, briefly and without insisting, until all ranks have come here."""
        if self._way is None or self.size > _MOST_ON_A_NODE:
            return
        broadcast, topic = self._connection.broadcast, self._topic("here")
        self._keys += [] if self.rank else [self._key("here")]
        with suppress(dist.DistError):
            if self._in_time(lambda: self._store.add(self._key("here"), 1)) == self.size:
                self._in_time(lambda: broadcast.post(topic, b""))
            with broadcast.listening(lambda: topic in broadcast.heard or self._topic("failed") in broadcast.heard):
                self._connection.client.wait(lambda: topic in broadcast.heard, _CATCH_UP)

    def publish(self, values: Mapping[str, bytes]) -> None:
        """Leave these for other ranks to `collect` after the next round. Each has at most `client.PART` bytes."""
        keys = [self._key("shared", name) for name in values]
        try:
            self._in_time(lambda: self._store.multi_set(keys, list(values.values())))
        except dist.DistError as error:
            raise lost(self._purpose, error) from None
        self._published += keys

    def collect(self, names: Sequence[str]) -> list[bytes]:
        """All in one request. They are empty once the rank that has published them has failed."""
        try:
            found: list[bytes] = self._in_time(lambda: self._store.multi_get([self._key("shared", n) for n in names]))
        except dist.DistError as error:
            raise lost(self._purpose, error) from None
        return found

    @interrupts.held()
    def leave(self, error: BaseException | None = None) -> None:
        if self._way is None:
            return
        with suppress(dist.DistError):
            if error is not None and self._failure is None:
                self._tell(error)
            if self._connection.generation.prefix and not self.was_declined:
                self._sign_out(is_clean=error is None and self._failure is None)

    def _tell(self, error: BaseException) -> None:
        kind = type(error).__name__
        text = f"rank {self.members[self.rank]} failed in {self._purpose}: {kind}: {error}"
        is_ours = isinstance(error, errors.CheckpointError)
        own = _Failure(text.encode(errors="replace").decode(), kind if is_ours else "")
        while True:
            self._post(own)
            self._failure = self._heard_failure() or own
            if not self._skip_if_missed():
                return

    def _sign_out(self, is_clean: bool) -> None:
        client, gone = self._connection.client, self._key("gone")
        others = self.size - 1 - len({*(self._failure.missing if self._failure else ())} - {0})

        def sign() -> None:
            self._withdraw(is_clean)
            if self.rank and self._store.add(self._key("left"), 1) >= others:
                client.wake(gone)

        if self.rank or self._published:
            self._in_time(sign)
        if self.rank or not others:
            return
        have_left = client.start(lambda: client.await_key(gone, b""))
        if not client.wait(have_left.done, min(_LINGER, self._timeout)):
            self._in_time(lambda: client.wake(gone))
        elif is_clean and not have_left.exception():
            self._in_time(self._tidy)

    def _withdraw(self, is_clean: bool) -> None:
        if is_clean:
            for key in dict.fromkeys(self._published):
                self._store.delete_key(key)
        elif self._published:
            # A rank that has not heard of the failure would wait for a key that is gone.
            self._store.multi_set(self._published, [b""] * len(self._published))

    def _tidy(self) -> None:
        for key in [*self._keys, self._key("left"), self._key("gone")]:
            self._store.delete_key(key)
        self._connection.broadcast.delete_before(self._replied)
