import pytest
from torch.distributed.checkpoint import FileSystemReader, FileSystemWriter, staging

from tensorkeep.compat import dcp
from tests.versions import needs_torch


@needs_torch("2.9", "DefaultStager")
@pytest.mark.parametrize("in_background", [False, True])
def test_a_stager_tells_whether_it_stages_in_the_background(in_background):
    stager = staging.DefaultStager(staging.StagingOptions(False, False, in_background, False))
    assert dcp.stages_in_background(stager) is in_background
    stager.close()


def test_the_writer_and_reader_for_urls_are_there():
    assert issubclass(dcp.FsspecWriter, FileSystemWriter) and issubclass(dcp.FsspecReader, FileSystemReader)
