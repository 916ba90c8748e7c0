"""Megatron-Core's `GPTModel` on two ranks of the CPU, with Megatron's own checkpoints as the reference."""

import itertools
import warnings
from argparse import Namespace
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tensorkeep as tk
from tensorkeep.compat.megatron import WRAPPERS
from tensorkeep.integrations import dcp
from tests.launch import launch, outcome
from tests.state.objects import Holder
from tests.training import assert_same

# Sizes of tensor and pipeline parallelism, and the vocabulary with its padding.
TP2, TP1, PP2 = (2, 1, 128), (1, 1, 64), (1, 2, 96)


@cache
def group(ranks):
    return dist.new_group(ranks)


def gpt(layout, seed, tied=False, **settings):
    torch.cuda.current_device, torch.cuda.synchronize = lambda: "cpu", lambda *_: None
    torch.Tensor.cuda = lambda tensor: tensor
    warnings.filterwarnings("ignore", module="megatron")
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    tensor, pipeline, vocabulary = layout
    # Megatron makes dozens of groups each time, and gloo's threads would stay.
    parallel_state.create_group = lambda ranks, **_: group(tuple(ranks))
    with mock.patch.object(dist, "destroy_process_group"):
        parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tensor, pipeline)
    torch.manual_seed(seed)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=16,
        num_attention_heads=4,
        gated_linear_unit=True,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        tensor_model_parallel_size=tensor,
        pipeline_model_parallel_size=pipeline,
        **settings,
    )
    ends = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(settings.get("num_moe_experts")),
        vocabulary,
        8,
        share_embeddings_and_output_weights=tied,
        **ends,
    )
    with torch.no_grad():
        for parameter in model.parameters():
            # Biases and norms start out the same for every seed.
            parameter.add_(torch.randn(parameter.shape))
        if tied and pipeline > 1:
            dist.broadcast(model.shared_embedding_or_output_weight().data, 0)
    if pipeline == 1:
        assert model.embedding.word_embeddings.weight.shape == (vocabulary // tensor, 16)
    assert len(model.decoder.layers) == 2 // pipeline
    return model


def megatron_save(state, path):
    from megatron.core import dist_checkpointing

    path.mkdir(parents=True, exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(state, str(path))
    dist.barrier()
    return path


def megatron_load(model, path):
    from megatron.core import dist_checkpointing

    model.load_state_dict(dist_checkpointing.load({"model": model.sharded_state_dict()}, str(path))["model"])
    return weights(model)


def weights(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


class Sharding:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return self.model.sharded_state_dict()

    def load_state_dict(self, state):
        self.model.load_state_dict(state)


FORMS = {
    "module": lambda model: {"model": model},
    "dict": lambda model: {"model": model.sharded_state_dict()},
    "flat": lambda model: model.sharded_state_dict(),
    "object": lambda model: {"model": Sharding(model)},
}


def across(folder, before, after, **settings):
    source = gpt(before, 0, **settings)
    theirs = megatron_save({"model": source.sharded_state_dict(), "iteration": 7}, folder / "megatron")
    # The other forms store what the dict does.
    forms = FORMS if before == TP2 and after == TP1 else {name: FORMS[name] for name in ("module", "dict")}
    paths = [tk.save(form(source) | {"iteration": 7}, folder / name, step=7) for name, form in forms.items()]
    expected = megatron_load(model := gpt(after, 1, **settings), theirs)
    for path in (*paths, theirs):
        for name, form in forms.items():
            for parameter in model.parameters():
                parameter.data.fill_(5)
            restored = tk.restore(state := form(model) | {"iteration": 0}, path)
            assert (restored.step, state["iteration"], restored.inexact) == (7, 7, []), (path, name)
            assert_same(weights(model), expected, f"{path} into {name}: ")


def tensor_parallelism_goes_from_2_to_1(folder):
    across(folder / "2-1", TP2, TP1)


def tensor_parallelism_goes_from_1_to_2(folder):
    across(folder / "1-2", TP1, TP2)


def pipeline_stages_become_tensor_parallelism_and_back(folder):
    for tied in (False, True):
        across(folder / f"pp-tp-{tied}", PP2, TP2, tied=tied)
        across(folder / f"tp-pp-{tied}", TP2, PP2, tied=tied)


def a_checkpointer_saves_a_wrapped_model_again_and_again(folder):
    from megatron.core.distributed import DistributedDataParallel
    from megatron.core.transformer.module import Float16Module

    assert WRAPPERS[1] in {f"{base.__module__}.{base.__name__}" for base in DistributedDataParallel.__mro__}
    source = gpt(TP2, 0, bf16=True)
    with tk.Checkpointer(folder / "steps", {"model": Float16Module(source.config, source)}, overlap="all") as ckpt:
        for step in (1, 2):
            for parameter in source.parameters():
                parameter.data.mul_(2)
            ckpt.save(step)
    theirs = megatron_save({"model": source.sharded_state_dict()}, folder / "bf16")
    expected = megatron_load(gpt(TP1, 1).bfloat16(), theirs)
    model = gpt(TP1, 2).bfloat16()
    assert tk.restore({"model": model}, folder / "steps").step == 2
    assert_same(weights(model), expected)


def chunks_in_one_list_are_one_model(folder):
    whole = (source := gpt(TP2, 0)).sharded_state_dict()
    chunks = [{name: item for name, item in whole.items() if (".layers.1." in name) == last} for last in (False, True)]
    tk.restore({"model": (model := gpt(TP2, 1))}, tk.save({"model": chunks}, folder / "chunks"))
    assert_same(weights(model), weights(source))


def experts_go_from_two_ranks_to_one(folder):
    from megatron.core import parallel_state

    initialize = parallel_state.initialize_model_parallel
    experts = {"num_moe_experts": 4, "add_bias_linear": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            parallel_state, "initialize_model_parallel", lambda *a: initialize(*a, expert_model_parallel_size=2)
        )
        source = gpt(TP1, 0, expert_model_parallel_size=2, **experts)
    assert len(source.decoder.layers[0].mlp.experts.local_experts) == 2
    for parameter in source.decoder.layers[0].mlp.experts.parameters():
        parameter.data.add_(dist.get_rank())
    theirs = megatron_save({"model": source.sharded_state_dict()}, folder / "experts")
    paths = [tk.save(FORMS[name](source), folder / f"experts-{name}") for name in ("module", "dict")]
    expected = megatron_load(gpt(TP1, 1, **experts), theirs)
    for path in (*paths, theirs):
        tk.restore({"model": (model := gpt(TP1, 2, **experts))}, path)
        assert_same(weights(model), expected)


def a_torch_optimizer_follows_its_parameters(folder):
    def step(model, optim):
        for parameter in model.parameters():
            parameter.grad = parameter.detach().sin()
        optim.step()

    source = gpt(TP2, 0)
    step(source, optim := torch.optim.Adam(source.parameters()))
    saved = tk.save({"model": source, "optim": optim}, folder / "adam")
    step(source, optim)
    theirs = megatron_save({"model": source.sharded_state_dict()}, folder / "stepped")
    for layout in (TP1, PP2):
        expected, model = megatron_load(gpt(layout, 1), theirs), gpt(layout, 2)
        tk.restore({"model": model, "optim": (optim := torch.optim.Adam(model.parameters()))}, saved)
        step(model, optim)
        torch.testing.assert_close(weights(model), expected, rtol=0, atol=1e-6)


class Stepping:
    """One of Megatron's own optimizers around AdamW, which keeps a count of its steps in its group as Apex's does."""

    def __init__(self, model):
        from megatron.core.optimizer import FP32Optimizer, OptimizerConfig

        def initialize(optim, _):
            for p in (p for p in model.parameters() if not optim.state[p]):
                optim.state[p] = {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}

        keys = {"wd_mult": 1.0, "lr_mult": 1.0, "is_expert_parallel": False, "is_decoupled_lr": False}
        self.model, self.adam = model, torch.optim.AdamW([{"params": model.parameters(), **keys}])
        # It asks for a tensor on the GPU.
        with mock.patch("torch.tensor"):
            self.optim = FP32Optimizer(self.adam, OptimizerConfig(), initialize)
        self.load_state_dict = self.optim.load_state_dict

    def state_dict(self):
        return self.optim.sharded_state_dict(self.model.sharded_state_dict(), is_loading=True)

    def step(self):
        for parameter in self.model.parameters():
            parameter.grad = parameter.detach().sin()
        self.adam.step()
        self.adam.param_groups[0]["step"] = self.adam.param_groups[0].get("step", 0) + 1


def megatrons_optimizer_gets_the_counts_that_a_new_one_has_no_keys_for(folder):
    def entries(it):
        return {"model": it.model.sharded_state_dict(), "optimizer": it.state_dict()}

    (source := Stepping(gpt(TP2, 0))).step()
    paths = [tk.save({"model": source.model, "optimizer": source}, folder / "counts")]
    paths.append(megatron_save(entries(source), folder / "their-counts"))
    source.step()
    theirs = megatron_save({"model": source.model.sharded_state_dict()}, folder / "counted")
    for layout, path in itertools.product((TP1, PP2), paths):
        expected, resumed = megatron_load(gpt(layout, 1), theirs), Stepping(gpt(layout, 2))
        assert tk.restore({"model": resumed.model, "optimizer": resumed}, path).inexact == []
        assert resumed.adam.param_groups[0]["step"] == 1
        resumed.step()
        torch.testing.assert_close(weights(resumed.model), expected, rtol=0, atol=1e-6)


def the_stand_in_reads_megatrons_folder_by_dcps_names(folder):
    path = megatron_save({"model": (source := gpt(TP1, 0)).sharded_state_dict()}, folder / "by-names")
    dcp.load(state := {"output_layer.weight": torch.zeros(64, 16)}, checkpoint_id=path)
    assert_same(state["output_layer.weight"], source.output_layer.weight.detach())


def a_training_folder_restores_with_its_iteration_and_objects(folder):
    from megatron.core.dist_checkpointing import LocalNonpersistentObject, ShardedObject, ShardedTensor

    def make(model, value):
        rank = dist.get_rank()
        moment = ShardedTensor.from_rank_offsets(
            "optimizer.state.m", torch.full((2,), value * (rank + 1)), (0, rank, 2)
        )
        return {
            "model": model.sharded_state_dict(),
            "optimizer": {"state": {0: {"m": moment}}, "groups": [{"lr": value}], "own": LocalNonpersistentObject(1)},
            "rng_state": ShardedObject("rng_state", [{"seed": value * (rank + 1)}], (2,), (rank,)),
            "iteration": int(value),
            "args": Namespace(lr=value),
        }

    model = gpt(TP2, 0)
    for value in (9.0, 10.0):
        megatron_save(make(model, value), folder / f"run/iter_{int(value):07}")
    for path in (folder / "run", tk.save(make(model, 10.0), folder / "ours", step=10)):
        assert tk.restore(state := make(model, 0.0), path).step == 10
        mine = 10.0 * (dist.get_rank() + 1)
        assert (state["iteration"], state["args"].lr, state["optimizer"]["groups"]) == (10, 10, [{"lr": 10}])
        assert state["optimizer"]["state"][0]["m"].data.tolist() == [mine] * 2
        assert state["rng_state"].data == [{"seed": mine}]


def only_the_main_replica_is_written_and_a_gap_is_an_error(folder):
    from megatron.core.dist_checkpointing import ShardedTensor

    rank = dist.get_rank()
    item = ShardedTensor.from_rank_offsets("w", torch.full((2,), 1.0 + rank), replica_id=(0, 1 - rank))
    assert tk.load(tk.save({"model": {"a": item}}, folder / "replicas"))["model"]["w"].tolist() == [2, 2]
    with pytest.raises(tk.RankError, match=r"model/w .* leave a gap"):
        tk.save({"model": {"a": replace(item, replica_id=1)}}, folder / "replicas")


def a_factory_may_make_copies_under_several_keys(folder):
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

    def build(key, tensor, *_):
        cut = (0, dist.get_rank(), 2)
        return [ShardedTensor.from_rank_offsets(f"{key}.{at}", -column, cut) for at, column in enumerate(tensor.T)]

    def make(tensor):
        return {"a": ShardedTensorFactory("w", tensor, build, lambda columns: -torch.stack(columns, 1))}

    saved = tk.save({"it": make(own := torch.arange(6.0).view(3, 2) + 6 * dist.get_rank())}, folder / "factory")
    assert tk.load(saved)["it"]["w.1"].tolist() == [-1, -3, -5, -7, -9, -11]
    tk.restore({"it": (holder := Holder(make(torch.zeros(3, 2))))}, saved)
    assert_same(holder.state, {"a": own})


def a_module_in_per_rank_is_stored_as_each_rank_has_it(folder):
    saved = tk.save({"model": tk.PerRank(source := gpt(TP2, 0))}, folder / "per-rank")
    tk.restore({"model": tk.PerRank(model := gpt(TP2, 1))}, saved)
    assert_same(weights(model), weights(source))


def without_model_parallelism_the_names_are_the_modules_own(folder):
    for layer in (source := gpt(TP1, 0)).decoder.layers:
        layer.adapter = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    loaded = tk.load(tk.save({"model": source}, folder / "plain"))["model"]
    assert_same(dict(loaded), dict(source.state_dict()))


CASES = [
    tensor_parallelism_goes_from_2_to_1,
    tensor_parallelism_goes_from_1_to_2,
    pipeline_stages_become_tensor_parallelism_and_back,
    a_checkpointer_saves_a_wrapped_model_again_and_again,
    chunks_in_one_list_are_one_model,
    experts_go_from_two_ranks_to_one,
    a_torch_optimizer_follows_its_parameters,
    megatrons_optimizer_gets_the_counts_that_a_new_one_has_no_keys_for,
    the_stand_in_reads_megatrons_folder_by_dcps_names,
    a_training_folder_restores_with_its_iteration_and_objects,
    only_the_main_replica_is_written_and_a_gap_is_an_error,
    a_factory_may_make_copies_under_several_keys,
    a_module_in_per_rank_is_stored_as_each_rank_has_it,
    without_model_parallelism_the_names_are_the_modules_own,
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return launch(2, CASES, tmp_path_factory.mktemp("megatron"), timeout=900)


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_on_real_ranks(results, case):
    outcome(results[case])
