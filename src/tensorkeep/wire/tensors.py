"""A tensor as a checksummed message, whole or in parts."""

import dataclasses
import enum
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import torch
import xxhash

from tensorkeep.devices import memory
from tensorkeep.errors import CorruptError, UnsupportedError
from tensorkeep.format import boxes, codecs, dtypes
from tensorkeep.format.codecs.codec import PartSpecs
from tensorkeep.format.subclass import has_own_form


class CompressionType(enum.IntEnum):
    """How a message's values are encoded.

    Integer, bool and complex tensors are sent unchanged. So is any tensor that the encoding would not make smaller,
    such as bfloat16 under `FLOAT16`. NaN and infinities stay in place.

    Attributes:
        NONE: The tensor's own bytes. The others lose precision.
        MEANSTD_LAST_AXIS_FLOAT16: Two bytes a value, after each row is scaled by its mean and standard deviation.
            Those are sent too, with the least and greatest value. It is the checkpoint codec `meanstd_float16`.
        FLOAT16: Two bytes a value. It is the checkpoint codec `float16`.
        QUANTILE_8BIT: One byte a value, which picks one of 256 bucket means. Zeros stay exact. It is the checkpoint
            codec `quantile_8bit`.

    Examples:
        >>> message = serialize_torch_tensor(torch.randn(8, 64), CompressionType.FLOAT16)
    """

    NONE = 0
    MEANSTD_LAST_AXIS_FLOAT16 = 1
    FLOAT16 = 2
    QUANTILE_8BIT = 3


CODEC_OF = {
    CompressionType.MEANSTD_LAST_AXIS_FLOAT16: "meanstd_float16",
    CompressionType.FLOAT16: "float16",
    CompressionType.QUANTILE_8BIT: "quantile_8bit",
}
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


class DamagedMessageError(CorruptError, RuntimeError):
    """Takes the problem, as a clause."""

    def __str__(self) -> str:
        return f"A tensor's message is damaged: {self.args[0]}. Have it sent again."


@dataclasses.dataclass
class TensorMessage:
    """A tensor, or one part of its stream. Every part describes the whole tensor."""

    buffer: bytes | memoryview = dataclasses.field(repr=False)
    size: tuple[int, ...]
    dtype: str
    compression: CompressionType
    # Of the three fields above and the whole payload.
    checksum: bytes
    # Where `buffer` starts in the payload; `None` if it was put together from parts that did not follow on.
    offset: int | None = 0

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self._with(self.buffer))

    @staticmethod
    def from_bytes(data: bytes) -> "TensorMessage":
        """The message that `to_bytes` made. Its buffer is a view of `data`."""
        try:
            return TensorMessage(*_DECODER.decode(data))
        except ValueError as error:
            raise DamagedMessageError(str(error)) from None

    def __reduce__(self) -> tuple[Any, ...]:
        # Views cannot be pickled.
        return TensorMessage, self._with(bytes(self.buffer))

    def _with(self, buffer: bytes | memoryview) -> tuple[Any, ...]:
        return buffer, self.size, self.dtype, self.compression, self.checksum, self.offset


_DECODER = msgspec.msgpack.Decoder(tuple[memoryview, tuple[int, ...], str, CompressionType, bytes, int | None])


def serialize_torch_tensor(
    tensor: torch.Tensor,
    compression_type: CompressionType = CompressionType.NONE,
    allow_inplace: bool = False,
) -> TensorMessage:
    """Turn a tensor into a message with a checksum. The tensor is never changed.

    Args:
        tensor: A dense tensor, on any device.
        compression_type: How to encode its values.
        allow_inplace: Let the message's buffer be a view of the tensor's memory. The tensor must then stay as it
            is until the message has been sent. Otherwise the buffer is a copy, as `bytes`.

    Returns:
        The message. Its `buffer` is the payload alone, and its `size`, `dtype` and `checksum` are beside that.
            `message.to_bytes()` gives all of it as MessagePack, to be sent. The static method
            `message.from_bytes(data)` reads that back, without copying the payload.

    Raises:
        UnsupportedError: The tensor is not plain and dense. Or a finite value is past the encoding's range, which is
            65504 for `FLOAT16` and 1e140 for the others. Or most nonzero values would be off by more than half.
        ValueError: `compression_type` is no `CompressionType`.

    Examples:
        >>> data = serialize_torch_tensor(torch.ones(3)).to_bytes()
    """
    compression = CompressionType(compression_type)
    if not isinstance(tensor, torch.Tensor):
        raise UnsupportedError(f"A tensor is needed, not a {type(tensor).__name__}. Use torch.as_tensor().")
    is_dense = not has_own_form(type(tensor)) and tensor.layout == torch.strided
    if not is_dense or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        raise UnsupportedError(
            "Only a plain dense tensor with data can be a message. Send to_dense(), dequantize() or "
            "to_local() of this one."
        )
    # Raises where encoding or copying would read memory that is not there.
    memory.bytes_of(tensor, "The tensor")
    parts = codecs.encode(tensor, CODEC_OF[compression]) if compression else {"values": codecs.dense(tensor)}
    views = codecs.payload_of(parts) or [memoryview(b"")]
    buffer = views[0] if allow_inplace and len(views) == 1 else b"".join(views)
    message = TensorMessage(buffer, tuple(tensor.shape), dtypes.NAMES[tensor.dtype], compression, b"")
    message.checksum = _checksum(message)
    return message


def deserialize_torch_tensor(serialized_tensor: TensorMessage) -> torch.Tensor:
    """Turn a message back into a tensor.

    Args:
        serialized_tensor: A whole message, from `serialize_torch_tensor` or `combine_from_streaming`.

    Returns:
        A new CPU tensor with the original shape and dtype.

    Raises:
        CorruptError: The message is incomplete, damaged or out of order. The error is also a `RuntimeError`.

    Examples:
        >>> deserialize_torch_tensor(serialize_torch_tensor(torch.ones(2)))
        tensor([1., 1.])
    """
    parts = codecs.parts_of(verified_payload(serialized_tensor), _part_specs(serialized_tensor))
    if not serialized_tensor.compression:
        return parts["values"]
    return codecs.decode(CODEC_OF[serialized_tensor.compression], parts, dtypes.named(serialized_tensor.dtype))


def verified_payload(message: TensorMessage) -> memoryview:
    """The buffer of a whole and sound message, with no copy: for those who want bytes and no tensor."""
    if message.offset != 0:
        raise DamagedMessageError("its parts are missing, repeated or out of order")
    if (wanted := codecs.nbytes(_part_specs(message))) != len(message.buffer):
        raise DamagedMessageError(f"it has {len(message.buffer)} bytes, not {wanted}")
    if _checksum(message) != message.checksum:
        raise DamagedMessageError("it does not match its checksum")
    return memoryview(message.buffer)


def split_for_streaming(serialized_tensor: TensorMessage, chunk_size_bytes: int) -> Iterator[TensorMessage]:
    """Cut a message into parts that can be sent one by one.

    Args:
        serialized_tensor: The message. If its buffer is a view, so are those of the parts.
        chunk_size_bytes: How many bytes of the buffer go into each part.

    Returns:
        `ceil(len(buffer) / chunk_size_bytes)` parts in order, or one if the buffer is empty. Each is a message.

    Raises:
        ValueError: `chunk_size_bytes` is less than 1.

    Examples:
        >>> len(list(split_for_streaming(serialize_torch_tensor(torch.ones(4)), 8)))
        2
    """
    if chunk_size_bytes < 1:
        raise ValueError(f"chunk_size_bytes must be 1 or more, not {chunk_size_bytes}.")
    buffer, base = serialized_tensor.buffer, serialized_tensor.offset
    return (
        dataclasses.replace(
            serialized_tensor,
            buffer=buffer[start : start + chunk_size_bytes],
            offset=None if base is None else base + start,
        )
        for start in range(0, len(buffer) or 1, chunk_size_bytes)
    )


def combine_from_streaming(stream: Iterable[TensorMessage]) -> TensorMessage:
    """Join the parts of a message. A part that is missing or out of order shows when the result is deserialized.

    Args:
        stream: The parts from `split_for_streaming`, in order.

    Returns:
        One message.

    Examples:
        >>> parts = split_for_streaming(serialize_torch_tensor(torch.ones(2)), 4)
        >>> deserialize_torch_tensor(combine_from_streaming(parts))
        tensor([1., 1.])
    """
    parts = list(stream)
    if not parts:
        return TensorMessage(b"", (), "", CompressionType.NONE, b"", None)
    first = parts[0]
    offset = expected = first.offset
    for part in parts:
        if expected is None or part.offset != expected or part.checksum != first.checksum:
            offset = None
            break
        expected += len(part.buffer)
    buffer = first.buffer if len(parts) == 1 else b"".join(part.buffer for part in parts)
    return dataclasses.replace(first, buffer=buffer, offset=offset)


def _part_specs(message: TensorMessage) -> PartSpecs:
    size = tuple(message.size)
    if len(size) > 64 or not boxes.is_shape(size):
        raise DamagedMessageError("its shape is not that of any tensor")
    try:
        dtype, compression = dtypes.named(message.dtype), CompressionType(message.compression)
    except (UnsupportedError, ValueError):
        raise DamagedMessageError(f"{message.dtype!r} in compression {message.compression} is unknown") from None
    if dtype in _QUANTIZED:
        raise DamagedMessageError(f"a {dtype} tensor is more than its bytes")
    return codecs.part_specs(CODEC_OF[compression], size, dtype) if compression else {"values": (size, dtype)}


def _checksum(message: TensorMessage) -> bytes:
    checksum = xxhash.xxh3_128(msgspec.msgpack.encode((message.size, message.dtype, message.compression)))
    checksum.update(message.buffer)
    return checksum.digest()
