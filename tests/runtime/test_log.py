import logging

import pytest

import tensorkeep as tk
from tensorkeep.runtime import log


def test_a_warning_about_a_name_that_is_no_valid_text_reaches_a_log_file(tmp_path, monkeypatch):
    handler = logging.FileHandler(file := tmp_path / "log", encoding="utf-8")
    monkeypatch.setattr(log.logger, "handlers", [handler])
    with pytest.warns(tk.CheckpointWarning):
        log.warn("é\udcff is odd")
    handler.close()
    assert file.read_text(encoding="utf-8") == "é\\udcff is odd\n"
