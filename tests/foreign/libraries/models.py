"""Small models of Transformers with random weights, and public ones from the hub."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

_SMALL = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
CONFIGS = {
    "llama": _SMALL | {"tie_word_embeddings": True},
    # With more than ten experts, the order of their names is not that of their numbers.
    "mixtral": _SMALL | {"num_local_experts": 12},
    "qwen3_moe": _SMALL | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "head_dim": 16},
}
TOKENS = torch.arange(2, 26).view(2, 12)


def tiny(kind="llama", seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def download(name):
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"]))
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


@torch.no_grad()
def output(model):
    more = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=TOKENS, **more)[0]


def loaded(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def tensors(folder, pattern="*.safetensors"):
    return {name: tensor for file in Path(folder).glob(pattern) for name, tensor in load_file(file).items()}


def settings(file):
    return {key: sorted(v) if key == "target_modules" and v else v for key, v in json.loads(file.read_text()).items()}


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)
