"""Private names of `torch.distributed.checkpoint`, and the public ones that older versions lack."""

from enum import Enum
from typing import TYPE_CHECKING, Any

from torch.distributed.checkpoint import staging, state_dict_saver
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

__all__ = [
    "STAGERS",
    "AsyncCheckpointerType",
    "AsyncSaveResponse",
    "FsspecReader",
    "FsspecWriter",
    "has_extensions",
    "stages_in_background",
]

if TYPE_CHECKING:
    from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType, AsyncSaveResponse
else:
    AsyncCheckpointerType = getattr(state_dict_saver, "AsyncCheckpointerType", None) or Enum(
        "AsyncCheckpointerType", {"THREAD": "thread", "PROCESS": "process"}
    )
    # Only a `DefaultStager` asks for one, and torch has both or neither.
    AsyncSaveResponse = getattr(state_dict_saver, "AsyncSaveResponse", Any)

_DEFAULT_STAGER = getattr(staging, "DefaultStager", None)
STAGERS: list[type] = [kind for kind in (_DEFAULT_STAGER, staging.BlockingAsyncStager) if kind]


def stages_in_background(stager: Any) -> bool:
    """Whether `stager` makes `async_save` return two futures."""
    return type(stager) is _DEFAULT_STAGER and bool(stager._config.use_async_staging)


def has_extensions(writer: Any) -> bool:
    return hasattr(writer, "transforms") and bool(writer.transforms.extensions)
