"""The manifest, whose presence makes a folder a checkpoint, and the names of the files beside it."""

import re
import secrets
from collections.abc import Collection
from datetime import datetime
from typing import Annotated

import msgspec
import xxhash

from tensorkeep.errors import CorruptError, UnsupportedError

NAME = "manifest.json"
# The highest that can be read. A checkpoint says the lowest that can hold it.
VERSION = 2
# The most bytes that a manifest, an index or a data file's header may have.
METADATA_LIMIT = 1 << 30

Count = Annotated[int, msgspec.Meta(ge=0)]
AttemptName = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]

_OURS = re.compile(r"([0-9a-f]{16})(-\d+-\d+\.(?:safetensors|packed)|-\d+\.index|\.draft|\.manifest)")
_BLANK = "0" * 32


class Seal(msgspec.Struct, frozen=True, gc=False):
    """The size and checksum of one rank's index."""

    size: Count
    checksum: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]


class Process(msgspec.Struct, frozen=True, gc=False):
    """Who has written a manifest or a draft."""

    host: str
    pid: Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
    # Equal for processes that see each other's numbers, and the time of its start there. Only Linux tells.
    boot: str = ""
    started: Count = 0


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: str = "tensorkeep"
    version: int = 1
    checksum: str = _BLANK
    attempt: AttemptName
    sequence: Count
    created: Annotated[float, msgspec.Meta(ge=0, le=2.5e11)]
    step: Count | None
    tag: str | None
    # JSON has no NaN or infinity, so these are spelled "nan", "inf" and "-inf".
    metrics: dict[str, int | float | Annotated[str, msgspec.Meta(pattern=r"\A(nan|-?inf)\Z")]]
    # The tool whose checkpoint this one was imported from.
    origin: str | None = None
    writer: Process | None = None
    # Saved into a root by its own path, and so no sign that the run has a second writer.
    standalone: bool = False
    # The rest is known once all ranks have written.
    size: Count = 0
    # The part of `size` that the save wrote, and did not share with an earlier checkpoint. Older manifests lack it.
    written: Count | None = None
    nan: bool = False
    per_rank: list[str] = []
    indexes: list[Seal] = []

    @property
    def order(self) -> tuple[int, float]:
        """Higher for the newer of two."""
        return self.sequence, self.created

    @property
    def local_time(self) -> datetime:
        return datetime.fromtimestamp(self.created).astimezone()

    def numbers(self) -> dict[str, float]:
        """The metrics, all as numbers."""
        return {name: float(v) if isinstance(v, str) else v for name, v in self.metrics.items()}


class Label(msgspec.Struct, frozen=True):
    """What the caller of a save says about its checkpoint."""

    step: int | None = None
    tag: str | None = None
    metrics: dict[str, int | float | str] = {}
    # It replaces no checkpoint, and prunes none.
    is_rescue: bool = False


class _Preamble(msgspec.Struct):
    """What the manifests of all versions have in common."""

    format: str
    version: int
    checksum: str = ""


def new_attempt() -> str:
    return secrets.token_hex(8)


def attempt_of(file: str) -> str | None:
    """The attempt that wrote `file`, or `None` for a name that tensorkeep does not give."""
    match = _OURS.fullmatch(file)
    return match[1] if match else None


def is_checkpoint(files: Collection[str]) -> bool:
    """Whether a folder with these files is a checkpoint. Other tools have a manifest.json too."""
    return NAME in files and any(map(attempt_of, files))


def draft_name(attempt: str) -> str:
    return f"{attempt}.draft"


def is_draft(file: str) -> bool:
    return file.endswith(".draft") and attempt_of(file) is not None


def spare_name(attempt: str) -> str:
    """A second copy of the manifest, which counts where the first is missing."""
    return f"{attempt}.manifest"


def index_name(attempt: str, rank: int) -> str:
    return f"{attempt}-{rank}.index"


def data_name(attempt: str, rank: int, number: int, packed: bool = False) -> str:
    return f"{attempt}-{rank}-{number}.{'packed' if packed else 'safetensors'}"


def seal(data: bytes) -> Seal:
    return Seal(len(data), xxhash.xxh3_128_hexdigest(data))


def encode(manifest: Manifest) -> bytes:
    blank = msgspec.json.format(msgspec.json.encode(msgspec.structs.replace(manifest, checksum=_BLANK)))
    return blank.replace(_BLANK.encode(), seal(blank).checksum.encode(), 1)


def decode(data: bytes, where: str) -> Manifest:
    try:
        head = msgspec.json.decode(data, type=_Preamble)
        if head.format != "tensorkeep":
            raise ValueError("it is not a tensorkeep manifest")
        if head.version > VERSION and not _version_bit_flipped(data, head):
            raise UnsupportedError(
                f"{where} has format version {head.version}, and this tensorkeep reads up to version "
                f"{VERSION}. Upgrade to a newer tensorkeep."
            )
        if not _is_intact(data, head):
            raise ValueError("its checksum does not match")
        manifest = msgspec.json.decode(data, type=Manifest)
        if not manifest.indexes:
            raise ValueError("it lists no index")
        # JSON's whole numbers have no limit. Those of MessagePack, in which ranks pass a manifest on, have 64 bits.
        msgspec.msgpack.encode(manifest)
        return manifest
    except (ValueError, OverflowError, RecursionError) as error:
        raise CorruptError(f"{where} is damaged: {error}") from None


def _is_intact(data: bytes, head: _Preamble) -> bool:
    return seal(data.replace(head.checksum.encode(), _BLANK.encode(), 1)).checksum == head.checksum


def _version_bit_flipped(data: bytes, head: _Preamble) -> bool:
    """Damage to the version's digit must not pass for a newer format, which would stop a fallback."""
    stated = b'"version": %d' % head.version
    near = (version for version in range(1, VERSION + 1) if (head.version ^ version).bit_count() == 1)
    return any(_is_intact(data.replace(stated, b'"version": %d' % version, 1), head) for version in near)
