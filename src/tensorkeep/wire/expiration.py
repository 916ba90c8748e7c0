"""Records of things that last until a given time."""

from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")

DHTExpiration = float
"""Seconds, on whichever clock the records' owner reads."""


class ValueWithExpiration(NamedTuple, Generic[T]):
    """A value and the time until which it holds.

    Attributes:
        value: Any value.
        expiration_time: Seconds, on whichever clock the record's owner reads.

    Examples:
        >>> value, until = ValueWithExpiration("ready", time.time() + 60)
    """

    value: T
    expiration_time: DHTExpiration


class HeapEntry(NamedTuple, Generic[T]):
    """A key in a heap of expiration times. Entries are ordered by time alone, so keys need no order of their own.

    Attributes:
        expiration_time: Seconds, on whichever clock the heap's owner reads.
        key: What expires then.

    Examples:
        >>> min(HeapEntry(2.0, "late"), HeapEntry(1.0, None)).expiration_time
        1.0
    """

    expiration_time: DHTExpiration
    key: T

    def __lt__(self, other: tuple[Any, ...]) -> bool:
        return bool(self.expiration_time < other[0])

    def __le__(self, other: tuple[Any, ...]) -> bool:
        return bool(self.expiration_time <= other[0])

    def __gt__(self, other: tuple[Any, ...]) -> bool:
        return bool(self.expiration_time > other[0])

    def __ge__(self, other: tuple[Any, ...]) -> bool:
        return bool(self.expiration_time >= other[0])
