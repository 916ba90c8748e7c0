"""An engine as an entry of a state. Every rank runs each case."""

import json
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tensorkeep as tk
from tensorkeep.state import fence
from tests.integrations import deepspeed_engines as ds
from tests.roots import held_up
from tests.training import assert_same

SETUPS = [(stage, precision) for stage in range(4) for precision in ("fp32", "bf16")]


def _resumes(path, build):
    """A run that stops and goes on, in an engine built from other numbers, is the run that never stopped."""
    first, second = build(seed=0), build(seed=1)
    ds.train(first, 3)
    tk.save({"model": first}, path)
    assert tk.restore({"model": second}, path).inexact == []
    assert_same(ds.weights(second), ds.weights(first), str(path))
    assert_same(ds.train(second, 3), ds.train(first, 3), str(path))
    assert_same(ds.weights(second), ds.weights(first), str(path))
    return first, second


def every_stage_and_precision_resumes_bit_for_bit(folder):
    for stage, precision in SETUPS:
        path = folder / f"resume-{stage}-{precision}"
        first, second = _resumes(path, lambda seed, at=(stage, precision): ds.make(*at, seed))
        assert_same(ds.truth(second), ds.truth(first), str(path))
        left = folder.parent / "left" / f"{folder.name}-{stage}-{precision}"
        tk.save({"model": first}, left)
        if (wanted := ds.truth(first)) and dist.get_rank() == 0:
            torch.save(wanted, f"{left}.pt")
    dist.barrier()


def other_layouts_and_optimizers_resume_bit_for_bit(folder):
    offload = {"offload_optimizer": {"device": "cpu"}}
    variants = [
        (1, "bf16", {"data_types": {"grad_accum_dtype": "fp32"}}),
        (2, "bf16", {"zero": offload}),
        (3, "bf16", {"zero": offload | {"offload_param": {"device": "cpu"}}}),
        (3, "fp32", {"gradient_accumulation_steps": 2, "gradient_clipping": 0.1}),
        (1, "fp32", {"kind": torch.optim.NAdam}),
        (3, "fp32", {"kind": torch.optim.Adagrad}),
        (2, "bf16", {"zero": {"parameter_alignment": True}}),
    ]
    for number, (stage, precision, settings) in enumerate(variants):
        path = folder / f"variant-{number}"
        first, _ = _resumes(path, lambda seed, at=(stage, precision), more=settings: ds.make(*at, seed, **more))
        if "kind" not in settings:
            tk.save({"model": first}, path)
            stored, wanted = tk.load(path), ds.truth(first)
            assert_same(dict(stored["model"]), wanted["model"], str(path))
            assert_same(stored["model.optimizer"]["state"], wanted["moments"], str(path))


def parameters_in_round_robin_order_keep_their_names(folder):
    """DeepSpeed's accessors are wrong for this order, so an engine in the usual one is the judge."""
    first, second = ds.make(2, "bf16", zero={"round_robin_gradients": True}), ds.make(2, "bf16")
    assert_same(ds.train(first, 2), ds.train(second, 2))
    tk.save({"model": first}, folder / "round-robin")
    stored, wanted = tk.load(folder / "round-robin"), ds.truth(second)
    assert_same(dict(stored["model"]), wanted["model"])
    assert_same(stored["model.optimizer"]["state"], wanted["moments"])


def a_moving_loss_scale_resumes(folder):
    from deepspeed.accelerator import get_accelerator

    # DeepSpeed asks for a CPU that is fast at float16. torch computes in it on any.
    get_accelerator().is_fp16_supported = lambda: True
    fp16 = {"enabled": True, "initial_scale_power": 18, "loss_scale_window": 2, "hysteresis": 1}
    for stage in (0, 2, 3):
        first, second = _resumes(folder / f"fp16-{stage}", lambda seed, at=stage: ds.make(at, "fp32", seed, fp16=fp16))
        scales = [getattr(e.optimizer, "loss_scale_config", e.optimizer).cur_scale for e in (first, second)]
        assert scales[0] == scales[1] != 2**18
        assert second.skipped_steps == first.skipped_steps < 6


def what_any_stage_and_any_ranks_left_restores_at_every_stage(folder):
    """Returns the launches whose checkpoints there were."""
    left = sorted(path for path in (folder.parent / "left").iterdir() if path.is_dir())
    for at, (stage, precision) in enumerate(SETUPS):
        engine = ds.make(stage, precision, seed=2)
        for path in left[at % 3 :: 3]:
            with warnings.catch_warnings(action="ignore"):
                restored = tk.restore({"model": engine}, path)
            assert all("frozen" in inexact for inexact in restored.inexact)
            got, own = ds.truth(engine), ds.weights(engine)
            wanted = ds.as_dtypes_of(torch.load(f"{path}.pt"), got)
            assert_same(got, wanted, f"{path.name} at stage {stage}")
            assert_same(own, {name: value.to(own[name].dtype) for name, value in wanted["model"].items()})
        assert all(loss.isfinite() for loss in ds.train(engine, 1))
    return sorted({path.name.rsplit("-", 2)[0] for path in left})


def the_state_may_name_the_optimizer_and_go_to_plain_objects_and_back(folder):
    for stage, precision in [(0, "fp32"), (0, "bf16"), (2, "bf16"), (3, "bf16")]:
        engine, state = ds.make(stage, precision), ds.plain(seed=1)
        named = {"model": engine, "optim": engine.optimizer, "sched": engine.lr_scheduler}
        ds.train(engine, 3)
        tk.save(named, folder / "named")
        assert tk.restore(state, folder / "named").skipped == ["model.engine"]
        got = ds.plain_truth(state)
        assert_same(got, ds.as_dtypes_of(ds.truth(engine), got))

        state["model"](torch.arange(4)).backward()
        state["optim"].step()
        state["sched"].step()
        tk.save(state, folder / "plain")
        with warnings.catch_warnings(action="ignore"):
            tk.restore(named, folder / "plain")
        assert named["optim"] is engine.optimizer
        got = ds.truth(engine)
        del got["counters"]
        assert_same(got, ds.as_dtypes_of(ds.plain_truth(state), got))


def a_plain_model_alone_starts_an_engine_with_a_warning(folder):
    state = ds.plain(seed=5)
    tk.save({"model": state["model"]}, folder / "pretrained")
    for stage in (1, 3):
        engine = ds.make(stage, "bf16")
        with pytest.warns(UserWarning, match="model.optimizer, model.lr_scheduler: not stored"):
            tk.restore({"model": engine}, folder / "pretrained")
        assert_same(ds.truth(engine)["model"]["wide.weight"], state["model"].wide.weight.detach())
        assert_same(ds.weights(engine), dict(ds.plain(seed=5)["model"].bfloat16().state_dict()))


def a_trained_engine_is_rewound_to_before_its_first_step(folder):
    from deepspeed.utils import safe_get_full_optimizer_state

    for stage in range(4):
        engine = ds.make(stage, "bf16")
        tk.save({"model": engine}, folder / "start")
        losses = ds.train(engine, 2)
        after = ds.truth(engine)
        tk.save({"model": engine}, folder / "after")
        tk.restore({"model": engine}, folder / "start")
        assert_same(ds.train(engine, 2), losses)
        assert_same(ds.truth(engine), after)
        for path in ("start", "after") if stage else ():
            tk.restore({"model": engine}, folder / path)
        if stage:
            moment = safe_get_full_optimizer_state(engine.module.up.bias, "exp_avg")
            assert_same(moment, after["moments"]["model.up.bias"]["exp_avg"])


def a_step_right_after_a_background_save_does_not_leak_into_it(folder):
    for stage, overlap in [(0, "all"), (2, "optimizer"), (2, "all"), (3, "all")]:
        engine = ds.make(stage, "bf16")
        ds.train(engine, 2)
        wanted, root = ds.truth(engine), folder / f"background-{stage}-{overlap}"
        with tk.Checkpointer(root, {"model": engine}, overlap=overlap) as ckpt, held_up() as waited:
            ckpt.save(2)
            assert not waited.is_set() and any(part.deferred for copy in fence._held for part in copy._layout.parts)
            ds.train(engine, 1)
            assert waited.is_set()
        stored = tk.load(root)
        assert_same(dict(stored["model"]), wanted["model"])
        assert_same(stored["model.optimizer"]["state"], wanted["moments"])


def a_checkpointer_resumes_dropout_in_a_nested_engine(folder):
    def net():
        model = ds.Net()
        model.up = torch.nn.Sequential(torch.nn.Dropout(0.5), model.up)
        return model

    engines = [ds.make(3, "bf16", seed, net=net) for seed in (0, 1)]
    with warnings.catch_warnings(action="error", category=UserWarning):
        with tk.Checkpointer(folder / "nested", {"nets": [engines[0]]}) as ckpt:
            ds.train(engines[0], 2)
            ckpt.save(2)
            losses = ds.train(engines[0], 2)
        with tk.Checkpointer(folder / "nested", {"nets": [engines[1]]}) as ckpt:
            assert ckpt.restore().step == 2
    assert_same(ds.train(engines[1], 2), losses)


def stage_3_gathers_only_its_persistent_parameters(folder):
    engine = ds.make(3, "bf16")
    ds.train(engine, 1)
    gathered = []
    for name, p in engine.module.named_parameters():
        for method in ("all_gather", "all_gather_coalesced"):
            real = getattr(p, method)

            def spy(params=None, *args, real=real, own=p, **options):
                gathered.extend(params or [own])
                return real(params, *args, **options)

            setattr(p, method, spy)
        assert p.ds_persist == (p.ds_numel == 1), name
    tk.save({"model": engine}, folder / "cut")
    assert gathered == []
    with mock.patch("tensorkeep.engine.read.native.NativeSource.read", autospec=True) as read:
        tk.restore({"model": engine}, folder / "cut")
    assert gathered and all(p.ds_persist for p in gathered)
    wide = [r.into.numel() for r in read.call_args.args[1] if r.stored.name == "model/wide.weight"]
    assert sum(wide) <= -(-199 * 199 // dist.get_world_size())


def a_skipped_parameter_keeps_its_weight_and_moments(folder):
    source, engine = ds.make(3), ds.make(2, seed=1)
    ds.train(source, 2), ds.train(engine, 2)
    tk.save({"model": source}, folder / "skip")
    wanted, before = ds.truth(source), ds.truth(engine)
    tk.restore({"model": engine}, folder / "skip", skip="model/wide.weight")
    wanted["model"]["wide.weight"] = before["model"]["wide.weight"]
    wanted["moments"]["model.wide.weight"] = before["moments"]["model.wide.weight"]
    assert_same(ds.truth(engine), wanted)


def a_parameter_without_stored_moments_gets_zeros_and_is_named(folder):
    state, engine = ds.plain(), ds.make(2)
    state["model"](torch.arange(4)).backward()
    state["model"].up.weight.grad = None
    state["optim"].step()
    tk.save(state, folder / "unused")
    ds.train(engine, 2)
    with pytest.warns(UserWarning, match="has no stored state"):
        restored = tk.restore(
            {"model": engine, "optim": engine.optimizer, "sched": engine.lr_scheduler}, folder / "unused"
        )
    assert restored.inexact == ["optim/state/model.up.weight"]
    moments = ds.truth(engine)["moments"]
    assert not moments["model.up.weight"]["exp_avg"].any()
    assert_same(moments["model.wide.weight"], ds.plain_truth(state)["moments"]["model.wide.weight"])


def what_cannot_be_right_is_refused_or_warned_of(folder):
    cut, flat = ds.make(3), ds.make(2, gradient_accumulation_steps=2)
    with mock.patch.object(cut, "has_moe_layers", True), pytest.raises(tk.UnsupportedError, match="mixture-of-experts"):
        tk.save({"model": cut}, folder / "refused")
    assert not (folder / "refused").exists()

    flat.backward(flat(ds.batch(0)))
    flat.step()
    with pytest.warns(UserWarning, match="middle of gradient accumulation"):
        tk.save({"model": flat}, folder / "early")
    with pytest.warns(UserWarning, match="master weights will overwrite it"):
        tk.restore({"model": flat.module}, folder / "early")

    def wider():
        model = ds.Net()
        model.down = torch.nn.Linear(199, 8)
        return model

    other = ds.make(3, seed=1, net=wider)
    before = ds.truth(other)
    with pytest.raises(tk.MismatchError, match=r"model/down.weight +stored \[7, 199\], wanted \[8, 199\]"):
        tk.restore({"model": other}, folder / "early")
    assert_same(ds.truth(other), before)


def the_advice_on_engines_resumes_bit_for_bit(folder):
    first, second = (ds.make(3, seed=seed, gradient_accumulation_steps=2) for seed in (0, 1))
    ds.train(first, 1)
    with pytest.raises(tk.UnsupportedError, match="Put its DeepSpeed engine in the state"):
        tk.save({"model": first.module}, folder / "advised")
    with pytest.raises(tk.UnsupportedError, match="Give yours another name"):
        tk.save({"model": first, "model.engine": 1}, folder / "advised")
    first.backward(first(ds.batch(0)))
    first.step()
    with pytest.warns(tk.CheckpointWarning, match="Save when engine.global_steps has just gone up"):
        tk.save({"model": first, "mine": 1}, folder / "advised")
    first.backward(first(ds.batch(1)))
    first.step()
    assert first.global_steps == 2
    with warnings.catch_warnings(action="error", category=tk.CheckpointWarning):
        tk.save({"model": first, "mine": 1}, folder / "advised")
        tk.restore(state := {"model": second, "mine": 0}, folder / "advised")
    assert_same((ds.train(second, 2), ds.truth(second), state["mine"]), (ds.train(first, 2), ds.truth(first), 1))


def a_stray_parameter_is_stored_as_an_attribute_of_the_module(folder):
    def build(seed):
        model, optim, sched = ds.plain(seed).values()
        torch.nn.init.constant_(model.gain, 1.5 + seed)
        return ds.initialize(model, ds.config(2), optim, sched)

    first, second = build(0), build(1)
    ds.train(first, 2)
    stray = first.module.gain
    del first.module.gain
    with pytest.raises(tk.UnsupportedError, match="Make it an attribute of the module"):
        tk.save({"model": first}, folder / "stray")
    first.module.gain = stray
    tk.restore({"model": second}, tk.save({"model": first}, folder / "stray"))
    assert_same(ds.truth(second), ds.truth(first))


def plain_modules_are_treated_as_in_a_process_without_deepspeed(folder):
    with pytest.raises(tk.UnsupportedError, match="Run the lazy module once"):
        tk.save({"model": torch.nn.LazyLinear(2)}, folder / "lazy")
    model = torch.nn.Linear(4, 4)
    model.register_buffer("weight_mask", torch.full((4, 4), -torch.inf).triu(1))
    tk.save({"model": model}, folder / "masked")
    assert not json.loads((folder / "masked/manifest.json").read_text())["nan"]


CASES = [
    every_stage_and_precision_resumes_bit_for_bit,
    what_any_stage_and_any_ranks_left_restores_at_every_stage,
    other_layouts_and_optimizers_resume_bit_for_bit,
    parameters_in_round_robin_order_keep_their_names,
    a_moving_loss_scale_resumes,
    the_state_may_name_the_optimizer_and_go_to_plain_objects_and_back,
    a_plain_model_alone_starts_an_engine_with_a_warning,
    a_trained_engine_is_rewound_to_before_its_first_step,
    a_step_right_after_a_background_save_does_not_leak_into_it,
    a_checkpointer_resumes_dropout_in_a_nested_engine,
    stage_3_gathers_only_its_persistent_parameters,
    a_skipped_parameter_keeps_its_weight_and_moments,
    a_parameter_without_stored_moments_gets_zeros_and_is_named,
    what_cannot_be_right_is_refused_or_warned_of,
    plain_modules_are_treated_as_in_a_process_without_deepspeed,
    the_advice_on_engines_resumes_bit_for_bit,
    a_stray_parameter_is_stored_as_an_attribute_of_the_module,
]
