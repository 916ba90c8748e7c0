"""Plain values as messages."""

from typing import Any, NoReturn

import torch

from tensorkeep.errors import CorruptError, UnsupportedError
from tensorkeep.format import composite, paths, typed, values


class MSGPackSerializer:
    """Nested plain values to MessagePack and back, with their types and without pickle.

    It uses the same encoding as a checkpoint, so tuples stay tuples, and `False` does not become `0`.

    Examples:
        >>> MSGPackSerializer.loads(MSGPackSerializer.dumps({"shape": (2, 3)}))
        {'shape': (2, 3)}
    """

    @staticmethod
    def dumps(obj: Any) -> bytes:
        """Encode a value as bytes.

        Args:
            obj: Plain values, nested in any way. Dataclasses, named tuples and enums become their plain data.

        Returns:
            The bytes for `loads`.

        Raises:
            UnsupportedError: It holds a tensor, an array, a generator, or an object that has no plain form.
        """
        return values.encode(obj, _only_plain)

    @staticmethod
    def loads(buf: bytes) -> Any:
        """Decode a value. Nothing is imported or run.

        Args:
            buf: What `dumps` returned.

        Returns:
            The value.

        Raises:
            CorruptError: The bytes are no such message.
            UnsupportedError: The message names a dtype that this torch lacks.
        """
        return typed.plain(values.decode(buf, _no_tensor, "The message"))


def _only_plain(value: Any, keys: paths.Keys) -> Any:
    if isinstance(value, torch.Tensor) or composite.take_apart(value):
        raise UnsupportedError(
            f"{paths.join(keys) or 'The value'} is a {type(value).__name__}, and a message holds only plain "
            "values. Send tensors as serialize_torch_tensor(tensor).to_bytes()."
        )
    return value


def _no_tensor(name: str) -> NoReturn:
    raise CorruptError(f"The message is damaged: it refers to a tensor, {name!r}")
