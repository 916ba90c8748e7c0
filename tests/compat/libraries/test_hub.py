import pytest
import torch

from tensorkeep.compat import hub
from tensorkeep.state import wrappers

transformers = pytest.importorskip("transformers")


def test_classes_are_where_they_are_looked_for():
    names = ("PreTrainedModel", "PreTrainedTokenizerBase", "ProcessorMixin", "ImageProcessingMixin")
    for name, path in zip((*names, "FeatureExtractionMixin"), (hub.MODEL, *hub.TOKENIZERS), strict=True):
        assert f"{getattr(transformers, name).__module__}.{name}" == path


def test_tables_stale_names_and_initial_buffers_are_still_there():
    config = transformers.MixtralConfig(num_hidden_layers=1, num_local_experts=2)
    with torch.device("meta"):
        model = transformers.MixtralModel(config)
    live = model.state_dict()
    assert wrappers.is_a(model, hub.MODEL)
    assert hub.has_tables()
    assert {target for target, _, _ in hub.conversions(model, live, list(hub.revert(model, live)))} == set(live)
    assert hub.stale(model, {"layers.0.rotary_emb.inv_freq", "other"}) == {"layers.0.rotary_emb.inv_freq"}
    assert hub.needed(model, {"norm.weight"}) == {"norm.weight"}
    computed = hub.initial_values(model, model.rotary_emb, ["inv_freq", "original_inv_freq"])
    assert torch.equal(computed["inv_freq"], type(model.rotary_emb)(config).inv_freq)
