"""Checksums that a device works out itself, to tell whether a tensor has changed without moving it."""

from collections.abc import Callable, Sequence

import torch
import xxhash

from tensorkeep import devices
from tensorkeep.devices import memory

# In words. Each row gives 8 bytes to fetch, and each batch takes 8 bytes a word on the device while it is summed.
_ROW, _BATCH = 1 << 16, 1 << 22


def begin(groups: Sequence[Sequence[torch.Tensor]]) -> Callable[[], list[bytes]]:
    """Queue the work behind training's. Returns the call that waits for a digest of each group of tensors.

    A row's sum of words, each times a random key for its place, misses a change with a chance of at most about 2**-32.
    """
    keys = {device: _keys(device) for device in {tensor.device for group in groups for tensor in group}}
    sums = [[row for tensor in group for row in _sums(tensor, keys[tensor.device])] for group in groups]
    arrived, counts = devices.fetch([row for rows in sums for row in rows]), [len(rows) for rows in sums]

    def digests() -> list[bytes]:
        found = iter(arrived())
        return [xxhash.xxh3_128_digest(b"".join(next(found) for _ in range(count))) for count in counts]

    return digests


def _keys(device: torch.device) -> torch.Tensor:
    """Odd numbers that look random. They are made there, with no generator and no copy from the host."""
    keys = torch.arange(1, _ROW + 1, dtype=torch.int64, device=device)
    for factor in (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D, 0x369DEA0F31A53F85):
        keys = keys * factor
        keys = keys ^ ((keys >> 32) & 0xFFFFFFFF)
    return keys | 1


def _sums(tensor: torch.Tensor, keys: torch.Tensor) -> list[torch.Tensor]:
    data = memory.flat(tensor).view(torch.uint8)
    # Words are narrower than the sums, or two changed sign bits would cancel out.
    words = data if len(data) % 4 or data.storage_offset() % 4 else data.view(torch.int32)
    whole = len(words) // _ROW * _ROW
    rows = [words[start : min(start + _BATCH, whole)].view(-1, _ROW) for start in range(0, whole, _BATCH)]
    if whole < len(words):
        rows.append(words[whole:].view(1, -1))
    return [(batch * keys[: batch.shape[1]]).sum(1) for batch in rows]
