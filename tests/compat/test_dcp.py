import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader, FileSystemWriter, staging

from tensorkeep.compat import dcp
from tests.children import in_child
from tests.versions import needs_torch


@needs_torch("2.9", "DefaultStager")
@pytest.mark.parametrize("in_background", [False, True])
def test_a_stager_tells_whether_it_stages_in_the_background(in_background):
    stager = staging.DefaultStager(staging.StagingOptions(False, False, in_background, False))
    assert dcp.stages_in_background(stager) is in_background
    stager.close()


def test_the_writer_and_reader_for_urls_are_there():
    assert issubclass(dcp.FsspecWriter, FileSystemWriter) and issubclass(dcp.FsspecReader, FileSystemReader)


def test_the_stand_in_needs_no_name_that_this_torch_lacks(root):
    # In a child, since the stand-in's import adds a hook to all optimizers.
    def work():
        from tensorkeep.integrations import dcp as stand_in

        saved = stand_in.async_save({"w": torch.ones(2)}, storage_writer=FileSystemWriter(root)).result()
        stand_in.load(state := {"w": torch.zeros(2)}, storage_reader=FileSystemReader(root))
        return list(saved.state_dict_metadata), state["w"].tolist()

    assert in_child(work) == (["w"], [1, 1])
