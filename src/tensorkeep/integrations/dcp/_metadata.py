"""What DCP's `save` returns: a description of all ranks' values."""

from typing import Any

import torch
from torch.distributed.checkpoint import metadata

from tensorkeep.engine.read.native import NativeSource
from tensorkeep.format.tree import Stored
from tensorkeep.integrations.dcp import _names
from tensorkeep.runtime.caching import cached_property
from tensorkeep.session.reader import CheckpointReader


class StoredMetadata(metadata.Metadata):
    """It reads the ranks' indexes when it is first asked for its values, which few callers ever do."""

    def __init__(self, reader: CheckpointReader) -> None:
        self._reader = reader
        self.storage_meta = metadata.StorageMeta(checkpoint_id=reader.path, save_id=reader.manifest.attempt)

    @cached_property
    def state_dict_metadata(self) -> dict[str, Any]:
        source, described = NativeSource(self._reader.store, self._reader.whole_manifest), {}
        for rank in range(source.ranks):
            nodes = _names.stored(source.tree(rank))
            for name in _names.leaves(nodes):
                if name not in described:
                    described[name] = _describe(nodes[name], source)
        return described

    def __reduce__(self) -> tuple[Any, ...]:
        return metadata.Metadata, (self.state_dict_metadata, None, None, self.storage_meta)


def _describe(value: Any, source: NativeSource) -> Any:
    if type(value) is not Stored:
        return metadata.BytesStorageMetadata()
    chunks = [metadata.ChunkStorageMetadata(torch.Size(b.offset), torch.Size(b.size)) for b in source.boxes_of(value)]
    return metadata.TensorStorageMetadata(metadata.TensorProperties(value.dtype), torch.Size(value.shape), chunks)
