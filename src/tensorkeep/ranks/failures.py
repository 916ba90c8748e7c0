"""How one rank's failure is told to the others, and the errors that they raise for it."""

import functools
from typing import Any

import msgspec

from tensorkeep import errors
from tensorkeep.errors import RankError
from tensorkeep.runtime import log


class Failure(msgspec.Struct):
    text: str
    # The name of the error's class, if that is one of ours.
    kind: str = ""
    # The ranks that were waited for in vain, and whether they never came to the exchange at all.
    missing: list[int] = []
    never_came: bool = False
    declined: bool = False

    def error(self) -> RankError:
        return _relayed(self.kind, self.text)


def raised(error: BaseException, member: int, purpose: str) -> Failure:
    kind = type(error).__name__
    text = f"rank {member} failed in {purpose}: {kind}: {error}"
    return Failure(text.encode(errors="replace").decode(), kind if isinstance(error, errors.CheckpointError) else "")


def timed_out(names: str, missing: list[int], purpose: str, timeout: float, is_first_round: bool) -> Failure:
    text = f"No answer from {names} within {timeout:g} s in {purpose}. "
    if never_came := is_first_round and bool(missing):
        text += 'Every rank must make this call; pass group="self" for one process to act alone.'
    else:
        text += "It has ended or hangs; if it is only slow, raise timeout."
    return Failure(text, missing=missing, never_came=never_came)


def died(dead: dict[int, str], members: tuple[int, ...], purpose: str) -> Failure:
    fates = log.some([f"rank {members[rank]} {fate}" for rank, fate in sorted(dead.items())])
    return Failure(f"{fates}, so {purpose} cannot go on. Its log tells why.", missing=sorted(dead))


def store_lost(purpose: str, error: BaseException) -> RankError:
    return RankError(
        f"The rendezvous store was lost during {purpose}. Its host, rank 0 or the launcher, "
        f"has probably ended or hangs: {str(error).splitlines()[0]}"
    )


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
