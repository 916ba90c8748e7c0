"""How ranks agree: through the rendezvous store, never the training process group, and never for ever."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any, Self, TypeVar

import msgspec
import torch.distributed as dist

from tensorkeep.errors import RankError
from tensorkeep.ranks import failures
from tensorkeep.ranks.connection import SILENT, Connection
from tensorkeep.ranks.failures import Failure
from tensorkeep.ranks.inbox import Inbox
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


def patience(timeout: float) -> float:
    """How long the store may take to answer."""
    return timeout + min(timeout, _GRACE)


class Exchange:
    """The rounds of messages of one save or restore, seen from one rank. One thread uses it at a time.

    In a round each rank puts its message into an inbox, and the last one wakes the leader. The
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
        self._connected, self._name, self._renumber = connection, name, renumber
        self._unreachable_after = math.inf if is_patient else UNREACHABLE_AFTER
        self._round = 0
        self._is_cut_off = False
        self._failure: Failure | None = None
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
        assert self._connected is not None
        return self._connected

    @property
    def _store(self) -> Any:
        return self._connection.client.store

    @property
    def _inbox(self) -> Inbox:
        return Inbox(self._connection.client, self._key(self._round), self.size)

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
        if self._connected is None:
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
            raise failures.store_lost(self._purpose, error) from None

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
        self._in_time(lambda: self._inbox.send(self.rank, self._purpose, data))
        self._wait(lambda: topic in broadcast.heard)
        self._begin_watching()
        return msgspec.msgpack.decode(broadcast.take(topic), type=kind)

    def _lead(self, message: Message, decide: Callable[[list[Message]], Reply], kind: Any) -> Reply:
        broadcast, topic = self._connection.broadcast, self._topic(self._round)
        reply = decide([message, *map(msgspec.msgpack.Decoder(kind).decode, self._gather())])
        data, self._replied = msgspec.msgpack.encode(reply), broadcast.position + 1
        self._in_time(lambda: broadcast.post(topic, data))
        broadcast.take(topic)
        return reply

    def _gather(self) -> list[bytes]:
        client, full = self._connection.client, self._inbox.full
        if self._round == 1:
            # The inbox of an exchange that the others have given up may be full.
            self._in_time(self._connection.broadcast.catch_up)
            if self._heard_failure():
                self._fail(None)
        self._in_time(lambda: self._inbox.send(self.rank, self._purpose, b""))
        filled = client.start(lambda: client.await_key(full, b""))
        try:
            self._wait(filled.done)
        finally:
            if not filled.done():
                client.start(lambda: client.wake(full))
        filled.result()
        self._begin_watching()
        return self._in_time(self._read_inbox)

    def _begin_watching(self) -> None:
        if not self._connection.is_watching:
            self._in_time(self._connection.begin_watching)

    def _read_inbox(self) -> list[bytes]:
        inbox = self._inbox
        messages = inbox.messages()
        self._keys += inbox.keys(messages)
        if [message.rank for message in messages] != list(range(self.size)):
            raise RankError(f"Two processes take part in {self._purpose} as one rank. Stop those of the last start.")
        if other := next((message for message in messages if message.purpose != self._purpose), None):
            raise RankError(
                f"{self._names([other.rank])} is in {other.purpose} while {self._names([0])} is in {self._purpose}. "
                "Every rank must make the same calls in the same order."
            )
        return list(map(inbox.data, messages[1:]))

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
                self._fail(failures.died(fates, self.members, self._purpose))
            if broadcast.error:
                raise broadcast.error
            if time.monotonic() >= deadline:
                self._fail(self._timed_out(self._in_time(self._missing)))
            if not has_warned and (waited := time.monotonic() - start) >= WARN_AFTER:
                has_warned = True
                self._warn(self._in_time(self._missing), waited)

    def _missing(self) -> list[int]:
        """Empty while the leader decides."""
        return sorted(set(range(self.size)).difference(message.rank for message in self._inbox.messages()))

    def _names(self, ranks: list[int]) -> str:
        return log.ranks(self.members[rank] for rank in ranks)

    def _warn(self, missing: list[int], waited: float) -> None:
        log.warn(f"Still waiting for {self._names(missing or [0])} in {self._purpose}, after {waited:.0f} s.")

    def _timed_out(self, missing: list[int]) -> Failure:
        return failures.timed_out(self._names(missing or [0]), missing, self._purpose, self._timeout, self._round == 1)

    def _fail(self, failure: Failure | None) -> None:
        """Raise the first failure of any rank, which may be this one."""
        with suppress(dist.DistError):
            if failure:
                self._post(failure)
        self._failure = self._heard_failure() or failure
        assert self._failure is not None
        raise self._failure.error()

    def _heard_failure(self) -> Failure | None:
        data = self._connection.broadcast.heard.get(self._topic("failed"))
        return msgspec.msgpack.decode(data, type=Failure) if data else None

    def _post(self, failure: Failure) -> None:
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
            self._post(Failure(f"{self._names([self.rank])} has stopped calling {self._purpose}", declined=True))

    @property
    def was_declined(self) -> bool:
        return self._failure is not None and self._failure.declined

    def let_others_catch_up(self) -> None:
        """Wait, briefly and without insisting, until all ranks have come here."""
        if self._connected is None or self.size > _MOST_ON_A_NODE:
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
            raise failures.store_lost(self._purpose, error) from None
        self._published += keys

    def collect(self, names: Sequence[str]) -> list[bytes]:
        """All in one request. They are empty once the rank that has published them has failed."""
        try:
            found: list[bytes] = self._in_time(lambda: self._store.multi_get([self._key("shared", n) for n in names]))
        except dist.DistError as error:
            raise failures.store_lost(self._purpose, error) from None
        return found

    @interrupts.held()
    def leave(self, error: BaseException | None = None) -> None:
        if self._connected is None:
            return
        with suppress(dist.DistError):
            if error is not None and self._failure is None:
                self._tell(error)
            if self._connection.generation.prefix and not self.was_declined:
                self._sign_out(is_clean=error is None and self._failure is None)

    def _tell(self, error: BaseException) -> None:
        own = failures.raised(error, self.members[self.rank], self._purpose)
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
