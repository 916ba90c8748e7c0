"""Notes: what a checkpoint says about a module or a tokenizer, beside its values. No reader of values needs them."""

import msgspec

from tensorkeep.errors import CorruptError
from tensorkeep.format.boxes import Box, Shape

SAMPLED = 16
CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG = "config.json", "generation_config.json", "adapter_config.json"


class Sample(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A few elements of one box of a tensor that is not stored. `box` is `None` where the rank had no data of it."""

    dtype: str
    shape: Shape
    box: Box | None
    data: bytes


class Adapter(msgspec.Struct, frozen=True, omit_defaults=True):
    """One adapter of a PEFT model."""

    # The text of adapter_config.json.
    config: bytes
    # By a tensor's name in PEFT's file: its name in the module.
    names: dict[str, str] = {}
    # PEFT's file holds values that it computes from the module's.
    is_computed: bool = False

    @property
    def is_at_top(self) -> bool:
        """Whether it was read from a folder of PEFT's, and not from one within that."""
        return all(theirs == ours for theirs, ours in self.names.items())


class Note(msgspec.Struct, frozen=True, omit_defaults=True):
    # For a `Trainable`: by name, a sample of each tensor that is left out, or of each of its inner tensors.
    frozen: dict[str, list[Sample]] | None = None
    # By name: the files that `from_pretrained` wants beside the weights.
    files: dict[str, bytes] = {}
    adapters: dict[str, Adapter] = {}
    # The weights have the layout of Transformers' files, which need not be that of its modules.
    is_hub_layout: bool = False
    # For a tokenizer, whose values are its files: a checksum of its vocabulary.
    vocabulary: str | None = None


# By path.
Notes = dict[str, Note]


def positions(count: int) -> range:
    """Which of a box's elements, counted row by row, are in its sample. The last is, since new rows go there."""
    # An odd step does not stay in one column of a matrix whose width is even.
    step = max(((count - 1) // (SAMPLED - 1) - 1) | 1, 1)
    return range(max(count - 1 - step * (SAMPLED - 1), 0), count, step)


def encode(notes: Notes) -> bytes | None:
    return msgspec.msgpack.encode(notes) if notes else None


def decode(data: bytes | None, where: str) -> Notes:
    try:
        return {} if data is None else msgspec.msgpack.decode(data, type=Notes)
    except (ValueError, RecursionError) as error:
        raise CorruptError(f"{where} is damaged: {error}") from None
