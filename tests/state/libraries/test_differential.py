"""The differential test, with other people's kinds among the rest."""

import attrs
import bitsandbytes as bnb
import pydantic
import torch
import torchao
from omegaconf import OmegaConf
from torch import nn
from torchao import quantization
from transformers import GPT2Config

from tests.state import random_states
from tests.state.test_differential import outcomes

WIDTH = 64


@attrs.define
class Slotted:
    first: object
    second: object


class Model(pydantic.BaseModel):
    first: object
    second: object


def record(b):
    return b.form.choice([Slotted, Model])(first=b.twins(1, random_states.MAKERS)[0], second=b.run.random())


def config(b):
    n = b.run.randrange(1, 5)
    whole = OmegaConf.create({"n": n, "out": b.run.choice(["???", "a"]), "model": {"width": "${n}", "sizes": [n] * n}})
    return b.form.choice([whole, whole.model, GPT2Config(n_layer=n, num_labels=n + 1, custom=[n])])


def layers(b):
    torch.manual_seed(b.run.getrandbits(32))
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


def torchao_weights(b):
    settings = b.form.choice([quantization.Int8WeightOnlyConfig, quantization.Float8WeightOnlyConfig])
    quantization.quantize_(model := layers(b), settings())
    return b.form.choice([model, model[0].weight])


def bitsandbytes_weights(b):
    torch.manual_seed(b.run.getrandbits(32))
    is_double = b.form.random() < 0.5
    model = nn.Sequential(bnb.nn.Linear4bit(WIDTH, WIDTH, compress_statistics=is_double, quant_type="nf4")).to("cpu")
    # Its `load_state_dict` refuses the scales that its `state_dict` gives.
    model.torch_cannot_load = True
    return model


def quantized_training(b):
    optimizers = [torchao.optim.AdamW8bit, torchao.optim.AdamW4bit, bnb.optim.AdamW8bit]
    return random_states.trained(b, layers(b), optimizers, WIDTH)


MAKERS = [*random_states.MAKERS, *[record, config, torchao_weights, bitsandbytes_weights, quantized_training] * 2]


def test_an_unchanged_script_gets_what_torch_gives_it_and_no_warning(tmp_path):
    with torch.compiler.set_stance("force_eager"):
        assert outcomes(tmp_path, range(60), drift=False, makers=MAKERS) == {"equal": 60}


def test_a_run_whose_state_has_drifted_gets_what_was_saved_or_is_told(tmp_path):
    with torch.compiler.set_stance("force_eager"):
        assert outcomes(tmp_path, range(60), drift=True, makers=MAKERS).keys() >= {"equal", "refused"}
