import importlib
import inspect
from types import SimpleNamespace

import pytest
import safetensors.torch
import sentence_transformers
import transformers
from transformers.integrations import integration_utils

from tensorkeep.compat.transformers import CONVERTER, FILE_WRITERS, intercepting, uploads_nothing
from tensorkeep.integrations.transformers._resuming import Resuming
from tensorkeep.integrations.transformers._saving import Saving


def test_the_methods_that_the_mixin_overrides_are_there():
    sources = {
        name: inspect.getsource(f) for half in (Resuming, Saving) for name, f in vars(half).items() if callable(f)
    }
    overrides = [name for name, source in sources.items() if f"super().{name}(" in source]
    assert len(overrides) >= 18
    assert [name for name in overrides if not hasattr(transformers.Trainer, name)] == ["_checkpoint_push_skip_names"]
    assert hasattr(sentence_transformers.SentenceTransformerTrainer, "_checkpoint_push_skip_names")


def test_the_writers_are_replaced_only_within_the_block():
    def current():
        return [getattr(importlib.import_module(module), name) for module, name in (*FILE_WRITERS, CONVERTER)]

    before = current()
    assert set(before[:-1]) == {safetensors.torch.save_file}
    with pytest.raises(KeyError), intercepting(lambda real: real, lambda real: real):
        assert [through() for through in current()] == before
        raise KeyError
    assert current() == before


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("WandbCallback", {"_log_model": integration_utils.WandbLogModel.END}),
        ("MLflowCallback", {"_log_artifacts": False}),
        ("TrackioCallback", {}),
    ],
)
def test_a_logger_that_is_said_to_upload_nothing_looks_at_nothing(name, settings):
    callback = object.__new__(getattr(integration_utils, name))
    vars(callback).update(settings, _initialized=True, _auto_end_run=False)

    assert uploads_nothing(callback)
    callback.on_save(None, SimpleNamespace(is_world_process_zero=True), None)

    vars(callback).update(_log_model=integration_utils.WandbLogModel.CHECKPOINT, _log_artifacts=True)
    assert uploads_nothing(callback) == (not settings)
