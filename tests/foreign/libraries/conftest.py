import warnings

import pytest

import tensorkeep as tk

pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    with warnings.catch_warnings(action="error", category=tk.CheckpointWarning):
        yield
