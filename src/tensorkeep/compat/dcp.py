"""Private names of `torch.distributed.checkpoint`."""

from typing import Any

from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

__all__ = ["FsspecReader", "FsspecWriter", "stages_in_background"]


def stages_in_background(stager: Any) -> bool:
    """Whether a `DefaultStager` makes `async_save` return two futures."""
    return bool(stager._config.use_async_staging)
