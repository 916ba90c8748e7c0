"""Each test provokes a message, does as it says, and checks the values."""

import resource
import tempfile

import pytest

from tensorkeep.wire import MPFuture

LARGE = bytes(range(256)) * (1 << 16)


def test_an_outcome_that_is_too_large_goes_through_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorkeep.wire.event_log._LARGEST_PAYLOAD", 1 << 16)
    giver, taker = MPFuture.make_pair()
    with pytest.raises(ValueError, match="Use a file"):
        giver.set_result(LARGE)
    (file := tmp_path / "outcome").write_bytes(LARGE)
    giver.set_result(file)
    assert taker.result(60).read_bytes() == LARGE


def test_futures_work_with_room_and_in_the_folder_of_tmpdir(tmp_path, monkeypatch):
    giver, taker = MPFuture.make_pair()
    # As on a full disk, the write takes what fits.
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(LARGE) // 2, usual[1]))
    try:
        with pytest.raises(OSError, match="Free some, or set TMPDIR"):
            giver.set_result(LARGE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert taker.exception(60) is not None

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    giver, taker = MPFuture.make_pair()
    assert tempfile.tempdir == str(tmp_path)
    giver.set_result(LARGE)
    assert taker.result(60) == LARGE
