import copy
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import tensorkeep as tk
from tests.launch import launch, outcome
from tests.roots import held_up
from tests.state.nets import lists
from tests.state.subclasses import inside
from tests.training import assert_same

torchao = pytest.importorskip("torchao")
from torchao import float8, optim, quantization  # noqa: E402

CONFIGS = {
    "int8": quantization.Int8WeightOnlyConfig,
    "int8 activations": quantization.Int8DynamicActivationInt8WeightConfig,
    "intx": lambda: quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)),
    "intx activations": quantization.Int8DynamicActivationIntxWeightConfig,
    "float8": quantization.Float8WeightOnlyConfig,
}
OPTIMIZERS = ["AdamW8bit", "AdamW4bit", "AdamWFp8"]


def layers(seed, width=96):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(128, width), nn.Tanh(), nn.Linear(width, 128))


def quantized(name, seed):
    quantization.quantize_(model := layers(seed), CONFIGS[name]())
    assert hasattr(model[0].weight, "__tensor_flatten__")
    return model


def batch():
    return torch.linspace(-1, 1, 16 * 128).view(16, 128)


def train(state, steps=2):
    with torch.compiler.set_stance("force_eager"):
        for _ in range(steps):
            state["optim"].zero_grad()
            state["model"](batch()).square().mean().backward()
            state["optim"].step()
    return state


def contents(state):
    return copy.deepcopy(inside([state["model"].state_dict(), state["optim"].state_dict()["state"]]))


@pytest.mark.parametrize("name", CONFIGS)
def test_quantized_weights_are_read_into_their_own_memory(root, name):
    old, new = quantized(name, 1), quantized(name, 2)
    tk.save({"model": old}, root)
    weight, held = new[0].weight, inside(new.state_dict())
    assert lists(tk.restore({"model": new}, root)) == {}
    assert new[0].weight is weight
    assert_same(held, inside(old.state_dict()))
    assert_same(new(batch()), old(batch()))
    loaded = tk.load(root)["model"]
    assert type(loaded["0.weight"]) is type(weight)
    assert_same(inside(loaded), held)


def test_quantized_and_plain_weights_refuse_each_other_untouched(tmp_path):
    models = {"int8": quantized("int8", 1), "float8": quantized("float8", 2), "plain": layers(3)}
    for name, model in models.items():
        tk.save({"model": model}, tmp_path / name)
    for name, model in models.items():
        before = copy.deepcopy(inside(model.state_dict()))
        for other in models.keys() - {name}:
            with pytest.raises(tk.MismatchError, match=r"model/0.weight +stored .*Tensor"):
                tk.restore({"model": model}, tmp_path / other)
        assert_same(inside(model.state_dict()), before)


def test_a_process_without_torchao_gets_the_inner_tensors_and_imports_nothing(root):
    tk.save({"model": quantized("int8", 1)}, root)
    code = (
        "import sys, tensorkeep as tk; weight = tk.load(sys.argv[1])['model']['0.weight'];"
        "print(weight['type'], weight['tensors']['qdata'].dtype, 'torchao' in sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", code, root], capture_output=True, text=True, check=True).stdout
    assert printed == "Int8Tensor torch.int8 False\n"


def with_optimizer(name, model):
    return {"model": model, "optim": getattr(optim, name)(model.parameters(), lr=0.01)}


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_low_bit_optimizers_go_on_bit_for_bit(root, name, steps_before):
    old = train(with_optimizer(name, layers(1)))
    assert hasattr(old["optim"].state[old["model"][0].weight]["exp_avg"], "__tensor_flatten__")
    tk.save(old, root)
    new = train(with_optimizer(name, layers(2)), steps_before)
    assert lists(tk.restore(new, root)) == {}
    assert_same(contents(train(new)), contents(train(old)))


def float8_training():
    state = {"model": (model := float8_layers(1, 256)), "optim": torch.optim.AdamW(model.parameters())}
    assert hasattr(model[0].weight, "__tensor_flatten__")
    return state


@pytest.mark.parametrize(
    ("make", "is_deferred"), [(float8_training, True), (lambda: with_optimizer("AdamW8bit", layers(1, 1024)), False)]
)
def test_a_step_right_after_a_save_does_not_leak_into_inner_tensors(root, make, is_deferred):
    wanted = contents(old := train(make()))
    with tk.Checkpointer(root, old, overlap="all") as ckpt, held_up() as waited:
        ckpt.save(1)
        train(old)
        assert waited.is_set() == is_deferred
    tk.restore(new := make(), root)
    assert_same(contents(new), wanted)


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def float8_layers(seed, width=96):
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return float8.convert_to_float8_training(layers(seed, width), config=config)


def sharded_rows(weight):
    """Quantized by row, so each rank's rows are a tensor of the same kind."""
    part = weight.detach().chunk(dist.get_world_size())[dist.get_rank()].clone()
    layer = nn.Linear(128, len(part))
    layer.weight.data = part
    quantization.quantize_(layer, CONFIGS["int8"]())
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    with torch.no_grad():
        like = DTensor.from_local(part, mesh, [Shard(0)])
        return DTensor(layer.weight.detach(), like._spec, requires_grad=False)


def optimizers_under_fsdp(folder):
    for name in OPTIMIZERS:
        old = train(with_optimizer(name, sharded(layers(1))))
        moment = old["optim"].state[old["model"][0].weight]["exp_avg"]
        assert isinstance(moment, DTensor)
        assert hasattr(moment.to_local(), "__tensor_flatten__")
        tk.save(old, folder / name)
        torch.save(contents(old), folder / f"{name}-{dist.get_rank()}.pt")
        new = with_optimizer(name, sharded(layers(2)))
        assert lists(tk.restore(new, folder / name)) == {}
        assert_same(contents(train(new)), contents(train(old)))


def float8_weights_under_fsdp(folder):
    old, new = sharded(float8_layers(1)), sharded(float8_layers(2))
    assert type(old[0].weight.to_local()).__name__ == "WeightWithDynamicFloat8CastTensor"
    tk.save({"model": old}, folder / "float8")
    assert lists(tk.restore({"model": new}, folder / "float8")) == {}
    assert_same(inside(new.state_dict()), inside(old.state_dict()))


def quantized_rows(folder):
    old, new = sharded_rows(layers(1)[0].weight), sharded_rows(layers(2)[0].weight)
    tk.save({"weight": old}, folder / "rows")
    assert lists(tk.restore({"weight": new}, folder / "rows")) == {}
    assert_same(inside(new), inside(old))


CASES = [optimizers_under_fsdp, float8_weights_under_fsdp, quantized_rows]


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder, launch(2, CASES, folder)


@pytest.mark.parametrize("case", CASES)
def test_subclasses_inside_dtensors_come_back(on_two_ranks, case):
    outcome(on_two_ranks[1][case.__name__])


def test_sharded_weights_restore_in_one_process(on_two_ranks):
    folder, _ = on_two_ranks
    weight, model = quantized("int8", 2)[0].weight, float8_layers(2)
    tk.restore({"weight": weight}, folder / "rows")
    assert_same(inside(weight), inside(quantized("int8", 1)[0].weight))
    tk.restore({"model": model}, folder / "float8")
    assert_same(inside(model.state_dict()), inside(float8_layers(1).state_dict()))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_sharded_moments_restore_in_one_process(on_two_ranks, name):
    folder, _ = on_two_ranks
    state = with_optimizer(name, layers(2))
    assert lists(tk.restore(state, folder / name)) == {}
    halves = [torch.load(folder / f"{name}-{rank}.pt")[1][0]["exp_avg"] for rank in range(2)]
    moment = contents(state)[1][0]["exp_avg"]
    for part in ("codes", "scale"):
        assert_same(moment[part], torch.cat([half[part] for half in halves]))
    train(state)


@pytest.mark.parametrize("to", ["safetensors", "hf"])
def test_an_export_never_drops_quantized_weights_and_its_advice_works(tmp_path, to):
    tk.save({"model": (model := quantized("int8", 1))}, tmp_path / "saved")
    with pytest.raises(tk.UnsupportedError, match=r"Int8Tensor\. Export to torch, or leave it out"):
        tk.export(tmp_path / "saved", tmp_path / "out", to=to)
    tk.export(tmp_path / "saved", tmp_path / "out", to=to, skip="*.weight")
    tk.export(tmp_path / "saved", tmp_path / "model.pt", to="torch")
    assert_same(inside(torch.load(tmp_path / "model.pt")["model"]), inside(model.state_dict()))
