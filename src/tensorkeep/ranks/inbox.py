"""The keys in the rendezvous store that collect all ranks' messages of one round."""

import msgspec

from tensorkeep.ranks.client import Client, rest_keys


class Message(msgspec.Struct, array_like=True, gc=False):
    rank: int
    purpose: str
    data: bytes
    # The number of further parts of `data`.
    rest: int


class Inbox:
    """Each rank appends its message and counts itself, and the last one creates the key `full`. Any thread may call."""

    def __init__(self, client: Client, prefix: str, size: int) -> None:
        self._client, self._prefix, self._size = client, prefix, size
        self.full, self._messages, self._count = (f"{prefix}/{name}" for name in ("full", "inbox", "count"))

    def send(self, rank: int, purpose: str, data: bytes) -> None:
        client = self._client
        encoded = msgspec.msgpack.encode(Message(rank, purpose, *client.put_rest(f"{self._prefix}/{rank}", data)))
        client.store.append(self._messages, len(encoded).to_bytes(4) + encoded)
        if client.store.add(self._count, 1) == self._size:
            client.wake(self.full)

    def messages(self) -> list[Message]:
        """Those that have come so far, by rank. Each has just the first part of its data."""
        stored = memoryview(self._client.peek(self._messages) or b"")
        decode, found, at = msgspec.msgpack.Decoder(Message).decode, [], 0
        while at < len(stored):
            start, at = at + 4, at + 4 + int.from_bytes(stored[at : at + 4])
            found.append(decode(stored[start:at]))
        return sorted(found, key=lambda message: message.rank)

    def data(self, message: Message) -> bytes:
        return self._client.join_rest(f"{self._prefix}/{message.rank}", message.data, message.rest)

    def keys(self, messages: list[Message]) -> list[str]:
        """All that the round has left in the store."""
        rests = (key for m in messages if m.rest for key in rest_keys(f"{self._prefix}/{m.rank}", m.rest))
        return [self.full, self._messages, self._count, *rests]
