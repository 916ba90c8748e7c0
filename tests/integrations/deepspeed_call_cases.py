"""`save_checkpoint` and `load_checkpoint`. Every rank runs each case."""

import argparse
import contextlib
import io
import itertools
import os
import runpy
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tensorkeep as tk
from tensorkeep.integrations.deepspeed import load_checkpoint, save_checkpoint
from tests.integrations import deepspeed_engines as ds
from tests.training import assert_same, flip


def the_calls_give_what_the_engines_own_give(folder):
    source, root = ds.make(2, "bf16"), folder / "same"
    ds.train(source, 3)
    client = {"epoch": 2, "best": torch.tensor([0.5]), "seen": {1: (2, 3)}}
    assert save_checkpoint(source, root / "ours", client_state=client) is True
    assert source.save_checkpoint(str(root / "theirs"), client_state=client) is True
    assert [(c.step, c.tag) for c in tk.checkpoints(root / "ours")] == [(3, (root / "theirs/latest").read_text())]

    flags = [{}, {"load_optimizer_states": False}, {"load_lr_scheduler_states": False}, {"load_module_only": True}]
    for options in flags:
        ours, theirs = ds.make(2, "bf16", seed=1), ds.make(2, "bf16", seed=1)
        path, state = load_checkpoint(ours, root / "ours", **options)
        _, wanted = theirs.load_checkpoint(str(root / "theirs"), **options)
        assert Path(path) == root / "ours/checkpoint_3"
        assert_same(state, {key: wanted[key] for key in client})
        assert_same(ds.weights(ours), ds.weights(theirs))
        # Told to leave out the optimizer, DeepSpeed may round the master weights to the model's precision.
        assert_same(ds.truth(ours), ds.truth(theirs) | {"model": ds.truth(source)["model"]}, str(options))


def client_state_that_differs_between_ranks_comes_back_as_from_the_engine(folder):
    rank = dist.get_rank()
    client = {"rank": rank, "loss": torch.full((2,), rank / 2), "seen": [7] * rank}
    for stage in (2, 3):
        engine, root = ds.make(stage), folder / f"client-{stage}"
        save_checkpoint(engine, root / "ours", client_state=client)
        engine.save_checkpoint(str(root / "theirs"), client_state=client)
        _, wanted = engine.load_checkpoint(str(root / "theirs"))
        assert_same(load_checkpoint(engine, root / "ours")[1], {key: wanted[key] for key in client})
        save_checkpoint(engine, root / "ours", client_state={"args": argparse.Namespace(seed=3)})
        with warnings.catch_warnings(action="error", category=tk.CheckpointWarning):
            assert load_checkpoint(engine, root / "ours")[1] == {"args": {"seed": 3}}
        save_checkpoint(engine, root / "ours")
        assert load_checkpoint(engine, root / "ours")[1] == {}


def a_mismatch_names_the_option_of_this_call(folder):
    model, optim, _ = ds.plain().values()
    save_checkpoint(ds.initialize(model, ds.config(0), optim), folder / "unscheduled")
    with pytest.raises(tk.MismatchError, match=r"(?s)lr_scheduler.*load_module_strict"):
        load_checkpoint(ds.make(0), folder / "unscheduled")


def any_text_is_a_tag_and_stays_in_the_folder(folder):
    engine, root = ds.make(1), folder / "tags/run"
    tags = [
        "1",
        "a/b",
        "../out",
        str(folder / "tags/absolute"),
        ".",
        "..",
        "latest",
        "checkpoint_0",
        "é \n\0*",
        "x" * 300,
    ]
    for number, tag in enumerate(tags):
        ds.train(engine, number % 2)
        save_checkpoint(engine, root, tag, {"number": number})
    assert os.listdir(root.parent) == ["run"]
    assert load_checkpoint(engine, root)[1] == {"number": len(tags) - 1}
    for number, tag in enumerate(tags):
        assert load_checkpoint(engine, root, tag)[1] == {"number": number}
        assert engine.global_steps == (number + 1) // 2
    assert load_checkpoint(engine, root, 1)[1] == {"number": 0}
    for unknown in ("2", "y" * 300, "\0"):
        with pytest.raises(tk.NotFoundError, match="has no checkpoint with the tag"):
            load_checkpoint(engine, root, unknown)


def a_tag_saved_again_is_replaced_and_becomes_the_newest(folder):
    engine, root = ds.make(1), folder / "again"
    for steps, tag in [(1, "best"), (1, None), (0, None), (1, "best")]:
        ds.train(engine, steps)
        save_checkpoint(engine, root, tag)
    assert [(c.step, c.tag) for c in tk.checkpoints(root)] == [(2, "global_step2"), (3, "best")]
    load_checkpoint(engine, root, "global_step2")
    save_checkpoint(engine, root, "best")
    assert [c.tag for c in tk.checkpoints(root)] == ["global_step2", "best"]
    assert load_checkpoint(engine, root) == (tk.checkpoints(root)[-1].path, {})
    assert engine.global_steps == 2


def no_checkpoint_gives_nones_and_damage_never_does(folder):
    engine, root = ds.make(3), folder / "damage"
    with pytest.warns(UserWarning, match="There is no checkpoint"):
        assert load_checkpoint(engine, root) == (None, None)
    with pytest.raises(TypeError, match="not a Net"):
        save_checkpoint(engine.module, root)
    with pytest.raises(ValueError, match="a path or a URL"):
        save_checkpoint(engine, "")

    def damage(step):
        dist.barrier()
        if dist.get_rank() == 0:
            flip(max((root / f"checkpoint_{step}").glob("*.safetensors")))
        dist.barrier()

    truths = []
    for _ in range(2):
        ds.train(engine, 1)
        save_checkpoint(engine, root)
        truths.append(ds.truth(engine))
    damage(2)
    with pytest.warns(UserWarning, match="passed over"):
        load_checkpoint(engine, root)
    assert_same(ds.truth(engine), truths[0])
    damage(1)
    with pytest.raises(tk.CorruptError):
        load_checkpoint(engine, root)


def a_run_can_switch_from_deepspeeds_own_checkpoints(folder):
    first, second, root = ds.make(2), ds.make(2, seed=1), folder / "switch/run"
    ds.train(first, 2)
    first.save_checkpoint(str(root), client_state={"by": "deepspeed"})
    first.save_checkpoint(str(root.parent), "outside")
    assert load_checkpoint(second, root)[1]["by"] == "deepspeed"
    assert_same(ds.train(second, 1), ds.train(first, 1))
    save_checkpoint(second, root, client_state={"by": "tensorkeep"})
    assert load_checkpoint(first, root)[1] == {"by": "tensorkeep"}
    assert load_checkpoint(first, root, "global_step2")[1]["by"] == "deepspeed"
    with pytest.raises(tk.CheckpointError, match="cannot lead out"):
        load_checkpoint(first, root, "../outside")


def an_engine_with_no_optimizer_saves_and_loads(folder):
    setups = [(0, "fp32"), (0, "bf16"), (3, "fp32"), (3, "bf16")]
    for stage, precision in setups:
        source, engine = (ds.initialize(ds.plain(seed)["model"], ds.config(stage, precision)) for seed in (0, 1))
        with torch.no_grad():
            engine(ds.batch(0))
            save_checkpoint(source, folder / "no-optimizer", "1")
            load_checkpoint(engine, folder / "no-optimizer", "1", load_optimizer_states=stage == 0)
            assert_same(engine(ds.batch(1)), source(ds.batch(1)))
        assert_same(ds.weights(engine), ds.weights(source))
    with pytest.raises(tk.MismatchError, match=r"model\.optimizer +not stored"):
        load_checkpoint(ds.make(3, "bf16"), folder / "no-optimizer")

    trained = ds.make(2, "bf16")
    ds.train(trained, 1)
    save_checkpoint(trained, folder / "no-optimizer")
    load_checkpoint(engine, folder / "no-optimizer")
    assert_same(ds.weights(engine), ds.weights(trained))


def _embedding_engine(kind, seed):
    torch.manual_seed(seed)
    parts = {"linear": nn.Linear(3, 1)}
    if kind != "none":
        parts |= {name: nn.Embedding(10, 3, sparse=kind == "sparse") for name in ("emb", f"only{seed}")}
    sparse = {"sparse_gradients": kind == "sparse"} if ds.is_old() else {}
    return ds.initialize(nn.ModuleDict(parts), ds.config(0, **sparse))


def models_with_no_a_dense_and_a_sparse_embedding_load_each_other(folder):
    for saved, live in itertools.product(("none", "dense", "sparse"), repeat=2):
        source, engine = _embedding_engine(saved, 0), _embedding_engine(live, 1)
        before, stored = ds.weights(engine), ds.weights(source)
        save_checkpoint(source, folder / "embeddings", "1")
        load_checkpoint(engine, folder / "embeddings", "1", False, False, False)
        assert_same(ds.weights(engine), {name: stored.get(name, own) for name, own in before.items()})
        if ds.is_old():
            shared = live != "none" and (live if saved == "none" else saved) == "sparse"
            wanted = {"emb.weight"} if shared else set()
            assert engine.sparse_tensor_module_names == wanted | ({"only1.weight"} if live == "sparse" else set())
        else:
            assert not hasattr(engine, "sparse_tensor_module_names")
        if (saved, live) != ("none", "none"):
            with pytest.raises(tk.MismatchError):
                load_checkpoint(engine, folder / "embeddings")


def a_sparse_embedding_resumes_bit_for_bit(folder):
    """For the version that has `sparse_gradients`."""

    def net():
        model = ds.Net()
        model.embed = nn.Embedding(11, 7, sparse=True)
        return model

    def sgd(groups, lr):
        return torch.optim.SGD(groups, lr, momentum=0.9)

    first, second = (ds.make(0, seed=seed, kind=sgd, net=net, sparse_gradients=True) for seed in (0, 1))
    ds.train(first, 2)
    save_checkpoint(first, folder / "sparse")
    load_checkpoint(second, folder / "sparse")
    assert second.sparse_tensor_module_names == {"embed.weight"}
    assert_same(ds.train(second, 3), ds.train(first, 3))
    assert_same(ds.weights(second), ds.weights(first))


def an_optimizer_and_a_scheduler_from_the_configuration_resume(folder):
    settings = {
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 3, "total_num_steps": 9}},
    }
    for stage in (0, 3):
        first, second = (ds.initialize(ds.plain(seed)["model"], ds.config(stage, **settings)) for seed in (0, 1))
        ds.train(first, 2)
        save_checkpoint(first, folder / "configured")
        load_checkpoint(second, folder / "configured")
        assert_same(ds.train(second, 3), ds.train(first, 3))
        assert_same(ds.truth(second), ds.truth(first))


def a_model_that_was_never_whole_resumes(folder):
    import deepspeed

    engines = []
    for seed in (0, 1):
        with deepspeed.zero.Init(config_dict_or_path=ds.config(3, "bf16")):
            model, optim, sched = ds.plain(seed).values()
        engines.append(ds.initialize(model, ds.config(3, "bf16"), optim, sched))
    ds.train(engines[0], 2)
    save_checkpoint(engines[0], folder / "init")
    load_checkpoint(engines[1], folder / "init")
    assert_same(ds.train(engines[1], 2), ds.train(engines[0], 2))
    assert_same(ds.truth(engines[1]), ds.truth(engines[0]))


def a_curriculum_goes_on_where_it_was(folder):
    import deepspeed

    metric = {
        "clustering_type": "single_cluster",
        "difficulty_type": "value",
        "min_difficulty": 8,
        "max_difficulty": 64,
        "schedule_type": "fixed_linear",
        "schedule_config": {"total_curriculum_step": 8, "difficulty_step": 8},
    }
    curriculum = {"enabled": True, "data_cluster_path": str(folder / "clusters"), "curriculum_metrics": {"m": metric}}
    sampling = {"enabled": True, "num_workers": 0, "curriculum_learning": curriculum}

    def sampler_and_engine():
        settings = ds.config(0, data_efficiency={"enabled": True, "data_sampling": sampling})
        engine = deepspeed.initialize(
            model=ds.Net(), training_data=torch.utils.data.TensorDataset(torch.arange(64)), config=settings
        )[0]
        return engine.training_dataloader.data_sampler, engine

    (first, source), (second, engine) = sampler_and_engine(), sampler_and_engine()
    batches = iter(first)
    next(batches), next(batches)
    save_checkpoint(source, folder / "curriculum")
    load_checkpoint(engine, folder / "curriculum")
    assert second.consumed_samples == first.consumed_samples > 0
    assert_same(second.state_dict(), first.state_dict())


def the_example_goes_on_at_another_stage(folder):
    """Returns what it printed. Launches with more ranks go further."""
    example, ranks = Path(__file__).parents[2] / "examples/deepspeed_zero.py", dist.get_world_size()
    argv = [str(example), str(folder.parent / "example"), "--stage", str(ranks), "--steps", str(10 * ranks)]
    with mock.patch("sys.argv", argv), contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(example))
        # A plain resume has nothing to warn of.
        with warnings.catch_warnings(action="error", category=tk.CheckpointWarning):
            assert runpy.run_path(str(example))["path"]
    return printed.getvalue()


CASES = [
    a_model_that_was_never_whole_resumes,
    a_curriculum_goes_on_where_it_was,
    the_example_goes_on_at_another_stage,
    the_calls_give_what_the_engines_own_give,
    client_state_that_differs_between_ranks_comes_back_as_from_the_engine,
    a_mismatch_names_the_option_of_this_call,
    any_text_is_a_tag_and_stays_in_the_folder,
    a_tag_saved_again_is_replaced_and_becomes_the_newest,
    no_checkpoint_gives_nones_and_damage_never_does,
    a_run_can_switch_from_deepspeeds_own_checkpoints,
    an_engine_with_no_optimizer_saves_and_loads,
    models_with_no_a_dense_and_a_sparse_embedding_load_each_other,
    an_optimizer_and_a_scheduler_from_the_configuration_resume,
]
