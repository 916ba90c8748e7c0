"""How ranks agree: through the rendezvous store, never the training process group, and never for ever."""

import functools
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from types import TracebackType
from typing import Any, Self, TypeVar

import msgspec
import torch.distributed as dist

from tensorkeep import errors
from tensorkeep.errors import RankError
from tensorkeep.runtime import interrupts, log, threads

Message = TypeVar("Message")
Reply = TypeVar("Reply")

WARN_AFTER = 30.0
# How long the leader stays for the others to hear the outcome: its process may host the store.
_LINGER = 5.0
_CATCH_UP = 0.2
# A TCPStore refuses values of more than 8 MB.
_PART = 1 << 22
# How long after the deadline for the other ranks the store itself is given up on.
_GRACE = 10.0
_SILENT = "it does not answer"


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


def in_time(work: Callable[[], Reply], timeout: float) -> Reply:
    """Use the store from another thread: torch waits for a frozen host with no deadline, and deaf to Ctrl-C."""
    future: Future[Reply] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threads.thread("exchange", run, daemon=True).start()
    interrupts.wait(lambda seconds: futures.wait([future], seconds).done, timeout + min(timeout, _GRACE))
    if not future.done():
        raise dist.DistNetworkError(_SILENT)
    return future.result()


def lost(purpose: str, error: Exception) -> RankError:
    return RankError(
        f"The rendezvous store was lost during {purpose}. Its host, rank 0 or the launcher, "
        f"has probably ended or hangs: {str(error).splitlines()[0]}"
    )


class Exchange:
    """The rounds of messages of one save or restore, seen from one rank. One thread uses it at a time.

    What any rank raises inside it, every rank raises.
    """

    def __init__(self, purpose: str, rank: int, members: tuple[int, ...], store: Any, timeout: float) -> None:
        self.rank, self.size, self.members = rank, len(members), members
        self._purpose, self._timeout = purpose, timeout
        self._store = store
        self._round = 0
        self._is_cut_off = False
        self._failure: _Failure | None = None
        self._leaders_keys: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.leave(error)

    def was_missed(self) -> bool:
        """Whether the others gave up on this exchange because this rank did not come."""
        with suppress(dist.DistError):
            failure = self._in_time(self._read_failure)
            return failure is not None and failure.never_came and self.rank in failure.missing
        return False

    def decline(self) -> None:
        """Tell any rank that comes to this exchange that this one will not."""
        failure = _Failure(f"{self._names([self.rank])} has stopped calling {self._purpose}", declined=True)
        with suppress(dist.DistError):
            self._in_time(lambda: self._post(failure))

    @property
    def was_declined(self) -> bool:
        return self._failure is not None and self._failure.declined

    def forget(self) -> None:
        """Remove what `decline` left in the store."""
        with suppress(dist.DistError):
            self._in_time(lambda: self._store.delete_key("failed"))

    def ask(
        self, message: Message, decide: Callable[[list[Message]], Reply], kinds: tuple[Any, Any] = (Any, Any)
    ) -> Reply:
        """Every rank sends a message, the leader decides, and every rank gets the reply.

        `kinds` are the types of message and reply, where they are more than plain lists and scalars.
        """
        if self._store is None:
            return decide([message])
        self._round += 1
        try:
            if self.rank == 0:
                return self._lead(message, decide, kinds[0])
            reply = self._in_time(lambda: self._follow(message))
            return msgspec.msgpack.decode(reply, type=kinds[1])  # type: ignore[no-any-return]
        except dist.DistError as error:
            raise lost(self._purpose, error) from None

    def _in_time(self, work: Callable[[], Reply]) -> Reply:
        if self._is_cut_off:
            raise dist.DistNetworkError(_SILENT)
        try:
            # The store is on rank 0's node, and cannot freeze without it.
            return in_time(work, self._timeout) if self.members[self.rank] else work()
        except dist.DistError:
            self._is_cut_off = True
            raise

    def let_others_catch_up(self) -> None:
        """Wait, briefly and without insisting, until all ranks have come here."""
        if self._store is None:
            return
        self._leaders_keys.append("here")
        with suppress(dist.DistError):
            self._in_time(self._catch_up)

    def _catch_up(self) -> None:
        start, arrived = time.monotonic(), self._store.add("here", 1)
        while arrived < self.size and (waited := time.monotonic() - start) < _CATCH_UP:
            _nap(waited + 0.02)
            arrived = self._store.add("here", 0)

    def _lead(self, message: Message, decide: Callable[[list[Message]], Reply], kind: Any) -> Reply:
        decode = msgspec.msgpack.Decoder(kind).decode
        reply = decide([message, *map(decode, self._in_time(self._gather))])
        data = msgspec.msgpack.encode(reply)
        self._leaders_keys += self._in_time(lambda: self._put(self._key("reply"), data))
        return reply

    def _gather(self) -> list[bytes]:
        self._leaders_keys += [*self._put(self._key(0), b""), self._key("count"), self._key("full")]
        self._wait(self._key("full"))
        sent = [data.partition(b"\0") for data in self._get([self._key(rank) for rank in range(1, self.size)])]
        for rank, (purpose, _, _) in enumerate(sent, 1):
            if purpose.decode() != self._purpose:
                raise RankError(
                    f"{self._names([rank])} is in {purpose.decode()} while {self._names([0])} is in {self._purpose}. "
                    "Every rank must make the same calls in the same order."
                )
        return [data for _, _, data in sent]

    def _follow(self, message: object) -> bytes:
        keys = self._put(self._key(self.rank), self._purpose.encode() + b"\0" + msgspec.msgpack.encode(message))
        if self._store.add(self._key("count"), 1) == self.size - 1:
            self._store.set(self._key("full"), b"1")
        self._wait(self._key("reply"))
        (reply,) = self._get([self._key("reply")])
        for key in keys:
            self._store.delete_key(key)
        return reply

    def _key(self, name: int | str) -> str:
        return f"{self._round}/{name}"

    def _put(self, key: str, data: bytes) -> list[str]:
        rest = {f"{key}+{n}": data[at : at + _PART] for n, at in enumerate(range(_PART, len(data), _PART))}
        for name, part in rest.items():
            self._store.set(name, part)
        self._store.set(key, len(rest).to_bytes(4) + data[:_PART])
        return [key, *rest]

    def _get(self, keys: list[str]) -> list[bytes]:
        found = []
        for key, data in zip(keys, self._store.multi_get(keys), strict=True):
            rest = [self._store.get(f"{key}+{n}") for n in range(int.from_bytes(data[:4]))]
            found.append(b"".join([data[4:], *rest]))
        return found

    def _wait(self, key: str) -> None:
        start, warned = time.monotonic(), False
        while not self._store.check([key]):
            if failure := self._read_failure():
                self._failure = failure
                raise _relayed(failure.kind, failure.text)
            waited = time.monotonic() - start
            if waited > self._timeout:
                self._post(self._timed_out())
            elif waited > WARN_AFTER and not warned:
                warned = True
                log.warn(f"Still waiting for {self._names(self._missing())} in {self._purpose}, after {waited:.0f} s.")
            _nap(waited)

    def _missing(self) -> list[int]:
        return [rank for rank in range(self.size) if not self._store.check([self._key(rank)])] or [0]

    def _names(self, ranks: list[int]) -> str:
        return log.some([f"rank {self.members[rank]}" for rank in ranks])

    def _timed_out(self) -> _Failure:
        missing = self._missing()
        text = f"No answer from {self._names(missing)} within {self._timeout:g} s in {self._purpose}. "
        if self._round == 1:
            text += 'Every rank must make this call; pass group="self" for one process to act alone.'
        else:
            text += "It has ended or hangs; if it is only slow, raise timeout."
        return _Failure(text, missing=missing, never_came=self._round == 1)

    def _read_failure(self) -> _Failure | None:
        if not self._store.check(["failed"]):
            return None
        return msgspec.msgpack.decode(self._store.get("failed"), type=_Failure)

    def _post(self, failure: _Failure) -> None:
        """The first failure is the cause, and stays."""
        self._store.compare_set("failed", "", msgspec.msgpack.encode(failure))

    def leave(self, error: BaseException | None = None) -> None:
        if self._store is None:
            return
        with suppress(dist.DistError):
            self._in_time(lambda: self._leave(error))

    def _leave(self, error: BaseException | None) -> None:
        if error is not None and self._failure is None:
            kind = type(error).__name__
            text = f"rank {self.members[self.rank]} failed in {self._purpose}: {kind}: {error}"
            is_ours = isinstance(error, errors.CheckpointError)
            self._post(_Failure(text.encode(errors="replace").decode(), kind if is_ours else ""))
        if self.rank:
            self._store.add("left", 1)
        elif not self.was_declined:
            self._wait_for_others(tidy=error is None)

    def _wait_for_others(self, tidy: bool) -> None:
        others = self.size - 1 - (len(self._failure.missing) if self._failure else 0)
        start = time.monotonic()
        while self._store.add("left", 0) < others:
            if (waited := time.monotonic() - start) > min(_LINGER, self._timeout):
                return
            _nap(waited)
        for key in [*self._leaders_keys, "left"] if tidy else ():
            self._store.delete_key(key)


def _nap(waited: float) -> None:
    interrupts.deliver()
    time.sleep(min(0.0002 + waited / 10, 0.05))
