"""Reads one tensor of a checkpoint in a local folder by docs/format.md alone, without tensorkeep or torch.

The checkpoint may be compressed, and from any number of ranks. Lossy codecs, and dtypes that NumPy lacks, are left out.
"""

import json
from pathlib import Path

import numpy as np
import zstandard
from msgspec import msgpack
from xxhash import xxh3_128


def checked(data, checksum):
    if xxh3_128(data).hexdigest() != checksum:
        raise ValueError("damaged")
    return data


def expand(data, size):
    width = data[0]
    payload, at = np.empty(size, np.uint8), 1 + 4 * width
    for p, length in enumerate(np.frombuffer(data[1:at], "<u4").tolist()):
        plane, at = data[at : at + length], at + length
        payload[p::width] = np.frombuffer(plane if length == size // width else zstandard.decompress(plane), np.uint8)
    return payload.tobytes()


def read_shard(file, start, stop, chunk, checksums, packing):
    cuts = [start, *range(start - start % chunk + chunk, stop, chunk), stop] if stop > start else []
    bounds, checksums = packing[2:] if packing else (cuts, checksums)
    for i in range(len(cuts) - 1):
        file.seek(bounds[i])
        data = checked(file.read(bounds[i + 1] - bounds[i]), checksums[16 * i : 16 * i + 16].hex())
        size = cuts[i + 1] - cuts[i]
        yield data if len(data) == size else expand(data, size)


def read_tensor(folder, name):
    text = Path(folder, "manifest.json").read_bytes()
    manifest = json.loads(text)
    checked(text.replace(manifest["checksum"].encode(), b"0" * 32, 1), manifest["checksum"])
    stem = Path(folder, manifest["attempt"])
    indexes = [
        msgpack.decode(checked(Path(f"{stem}-{rank}.index").read_bytes(), seal["checksum"]))
        for rank, seal in enumerate(manifest["indexes"])
    ]
    _, dtype, shape, writers, per_rank = next(t for t in indexes[0]["catalog"]["tensors"] if t[0] == name)
    tensor = np.empty(shape, dtype)
    for rank in [writers] if per_rank else range(len(indexes)):
        for _, (offset, size), n, *place in (s for s in indexes[rank]["shards"] if s[0] == name):
            with open(f"{stem}-{rank}-{n}.{'packed' if place[-1] else 'safetensors'}", "rb") as file:
                data = b"".join(read_shard(file, *place))
            box = tuple(slice(at, at + length) for at, length in zip(offset, size, strict=True))
            tensor[box] = np.frombuffer(data, dtype).reshape(size)
    return tensor
