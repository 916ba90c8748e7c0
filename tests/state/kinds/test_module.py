import itertools

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tensorkeep as tk
from tests.state.nets import lists, moments, net, saved, step, weights, with_adam
from tests.training import assert_same


def compiled(module):
    return torch.compile(module, backend="eager")


def with_child(wrap):
    def change(model):
        model.a = wrap(model.a)
        return model

    return change


WRAPPERS = {
    "plain": lambda model: model,
    "compiled": compiled,
    "child compiled": with_child(compiled),
    "parallel": nn.DataParallel,
    "checkpointed": checkpoint_wrapper,
    "child checkpointed": with_child(checkpoint_wrapper),
    "all": lambda model: compiled(nn.DataParallel(with_child(lambda a: checkpoint_wrapper(compiled(a)))(model))),
}


@pytest.mark.parametrize("stored", WRAPPERS)
def test_every_pair_of_wrappers_loads_strictly(root, stored):
    def make(wrapper, steps):
        bare = step(with_adam(net("module", a=nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))), steps)
        return bare | {"model": WRAPPERS[wrapper](bare["model"])}

    def values(state):
        return [*state["model"].parameters(), *state["model"].buffers()], state["optim"].state_dict()["state"]

    old = saved(make(stored, 2), root)
    assert {"a.0.weight", "module.bias"} <= set(tk.load(root)["model"])
    for wanted in WRAPPERS:
        new = make(wanted, 0)
        assert lists(tk.restore(new, root)) == {}
        assert_same(values(new), values(old))


def test_a_model_that_has_run_compiled_uses_the_restored_weights(root):
    old, model = saved({"model": net("a")}, root)["model"], compiled(net("a"))
    model(torch.ones(4))
    tk.restore({"model": model}, root)
    assert_same(model(torch.ones(4)), old(torch.ones(4)))


def tied(is_hooked=False):
    model = net("a", "b")
    model.b.weight = model.a.weight
    if is_hooked:
        model.register_load_state_dict_pre_hook(lambda *_: None)
    return model


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_ties_stay_tied(root, device):
    old = saved({"model": tied()}, root)["model"]
    with torch.device(device):
        new = tied()
    tk.restore({"model": new}, root)
    assert new.a.weight is new.b.weight
    assert_same(weights(new), weights(old))


@pytest.mark.parametrize(("device", "is_hooked"), [("cpu", False), ("cpu", True), ("meta", False)])
def test_a_tie_that_the_checkpoint_contradicts_is_an_error(root, device, is_hooked):
    old = saved({"model": net("a", "b")}, root)["model"]
    with torch.device(device):
        new = tied(is_hooked)
    with pytest.raises(tk.MismatchError, match=r"model/b\.weight +is tied to model/a\.weight"):
        tk.restore({"model": new}, root, strict=False)
    tk.restore({"model": new}, root, skip="model/b.weight")
    assert_same(new.b.weight, old.a.weight)


def test_a_tie_takes_equal_copies_or_just_one_of_its_names(root):
    old = tied()
    values = {key: value.clone() for key, value in weights(old).items()}
    for stored in (values, {key: value for key, value in values.items() if key != "a.weight"}):
        tk.save({"model": stored}, root)
        new = tied()
        assert lists(tk.restore({"model": new}, root)) == {}
        assert_same(weights(new), values)


def test_a_stored_tie_does_not_tie_a_model_that_has_none(root):
    old, new = saved({"model": tied()}, root)["model"], net("a", "b")
    tk.restore({"model": new}, root)
    assert new.a.weight.data_ptr() != new.b.weight.data_ptr()
    assert_same(weights(new), weights(old))


@pytest.mark.filterwarnings("error")
def test_a_meta_model_and_its_optimizer_are_filled_and_train_on(root):
    def make():
        model = net("a", "frozen", norm=nn.BatchNorm1d(4))
        model.frozen.requires_grad_(False)
        return with_adam(model)

    old = saved(step(make(), 2), root)
    with torch.device("meta"):
        new = make()
    assert lists(tk.restore(new, root)) == {}
    assert_same(weights(step(new, 2)["model"]), weights(step(old, 2)["model"]))


def test_a_meta_model_takes_the_memory_of_one_copy(root):
    tk.save({"model": nn.Linear(512, 512)}, root)
    model = nn.Linear(512, 512, device="meta")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        tk.restore({"model": model}, root)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert model.weight.nbytes <= allocated < 1.1 * model.weight.nbytes


def test_a_meta_rnn_and_a_parameter_subclass_are_filled(root):
    class Marked(nn.Parameter):
        pass

    old, new = nn.LSTM(4, 4), nn.LSTM(4, 4, device="meta")
    old.gain, new.gain = nn.Parameter(torch.ones(2)), Marked(torch.empty(2, device="meta"))
    tk.save({"model": old}, root)
    tk.restore({"model": new}, root)
    assert_same(new(torch.ones(2, 4)), old(torch.ones(2, 4)))
    assert (type(new.gain), new.gain.tolist()) == (Marked, [1, 1])


def test_what_stays_on_the_meta_device_is_named(root):
    tk.save({"model": net("a")}, root)
    with torch.device("meta"):
        model = net("a")
        model.register_buffer("table", torch.ones(2), persistent=False)
    with pytest.warns(UserWarning, match="meta device.*model/table"):
        tk.restore({"model": model}, root)


def test_lazy_modules_take_their_shapes_from_the_checkpoint(root):
    old = saved(step(with_adam(net("a", b=nn.BatchNorm1d(4))), 2), root)
    new = with_adam(net(a=nn.LazyLinear(4), b=nn.LazyBatchNorm1d()))
    assert lists(tk.restore(new, root)) == {}
    assert_same(weights(step(new)["model"]), weights(step(old)["model"]))


FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.filterwarnings("ignore:The run cannot continue")
def test_floats_convert_and_narrowing_is_inexact(root):
    for stored, wanted in itertools.product(FLOATS, FLOATS):
        old, new = saved(step(with_adam(net("a").to(stored))), root), with_adam(net("a").to(wanted))
        restored = tk.restore(new, root)
        is_exact = torch.promote_types(stored, wanted) == wanted
        assert ("model/a.weight" not in restored.inexact) == (not restored.inexact) == is_exact
        assert_same(new["model"].a.weight, old["model"].a.weight.to(wanted))
        assert_same(moments(new)["a.bias"]["exp_avg"], moments(old)["a.bias"]["exp_avg"].to(wanted))
        step(new)


def test_other_dtypes_do_not_convert(root):
    tk.save({"x": torch.ones(2, dtype=torch.int64)}, root)
    with pytest.raises(tk.MismatchError, match=r"stored torch\.int64, wanted torch\.float32"):
        tk.restore({"x": torch.ones(2)}, root, strict=False)


@pytest.mark.parametrize(
    ("where", "device"), [("on_device", "cpu"), ("cpu", "cpu"), (torch.device("cpu"), "cpu"), ("meta", "meta")]
)
def test_map_location_places_new_tensors_only(root, where, device):
    old, new = saved(step(with_adam(net("a"))) | {"x": torch.ones(2)}, root), with_adam(net("a")) | {"x": None}
    tk.restore(new, root, map_location=where)
    assert_same(weights(new["model"]), weights(old["model"]))
    made = [new["x"], moments(new)["a.weight"]["exp_avg"], tk.load(root, map_location=where)["model"]["a.bias"]]
    assert [tensor.device.type for tensor in made] == [device] * 3


@pytest.mark.parametrize("where", [{"cuda:0": "cpu"}, lambda storage, _: storage, "gpu", True, 1.5])
def test_any_other_map_location_is_a_type_error(root, where):
    with pytest.raises(TypeError, match="map_location"), tk.Checkpointer(root, {"x": 1}) as ckpt:
        ckpt.restore(map_location=where)
    with pytest.raises(TypeError, match="map_location"):
        tk.load(root, map_location=where)


class Scale(nn.Module):
    """Version 1 stored half the value, and called it `gamma`."""

    _version = 2

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2))

    def _load_from_state_dict(self, values, prefix, metadata, *rest):
        if metadata["version"] < 2:
            values[prefix + "weight"] = 2 * values.pop(prefix + "gamma")
        super()._load_from_state_dict(values, prefix, metadata, *rest)


@pytest.mark.parametrize(
    ("entry", "name", "rename"),
    [("model", "s", None), ("net", "s", {"model": "net"}), ("model", "t", {"model/s": "model/t"})],
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_module_migrates_from_the_stored_version(root, entry, name, rename, device):
    tk.save({"model": net(s=nn.ParameterDict({"gamma": torch.ones(2)}))}, root)
    with torch.device(device):
        model = net(**{name: Scale()})
    assert lists(tk.restore({entry: model}, root, rename=rename)) == {}
    assert getattr(model, name).weight.tolist() == [2, 2]


def test_load_hooks_run_once_and_see_the_stored_values(root):
    old, new, calls = saved({"model": net("a")}, root)["model"], net("a"), []

    def before(module, values, prefix, *_):
        calls.append("before")
        values[prefix + "bias"] = -values[prefix + "bias"]

    new.a.register_load_state_dict_pre_hook(before)
    new.register_load_state_dict_post_hook(lambda *_: calls.append("after"))
    tk.restore({"model": new}, root)
    assert calls == ["before", "after"]
    assert_same(new.a.bias, -old.a.bias)


class Bank(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("rows", torch.rand(size))

    def _load_from_state_dict(self, values, prefix, *rest):
        self.rows.resize_(values[prefix + "rows"].shape)
        self.size = len(self.rows)
        super()._load_from_state_dict(values, prefix, *rest)


def test_loading_code_may_take_another_shape_but_a_refused_restore_changes_nothing(root):
    old, new = saved({"model": net(bank=Bank(5))}, root)["model"], net("extra", bank=Bank(2))
    before = weights(new)
    with pytest.raises(tk.MismatchError, match="extra"):
        tk.restore({"model": new}, root)
    assert_same(weights(new), before)
    assert not hasattr(new.bank, "size")
    tk.restore({"model": new}, root, strict=False)
    assert_same(new.bank.rows, old.bank.rows)


def test_a_hook_does_not_excuse_a_shape_that_it_leaves_wrong(root):
    tk.save({"model": nn.Linear(4, 4)}, root)
    model = nn.Linear(4, 5)
    model.register_load_state_dict_pre_hook(lambda *_: None)
    with pytest.raises(tk.MismatchError, match=r"wanted \[5, 4\]"):
        tk.restore({"model": model}, root)


@pytest.mark.parametrize("extra", [{"vocabulary": ["a", "b"], "scale": torch.ones(3)}, torch.ones(5), None])
def test_extra_state_comes_back(root, extra):
    class Tagged(nn.Linear):
        extra = torch.zeros(1)

        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, extra):
            self.extra = extra

    old, new = net(a=Tagged(4, 4)), net(a=Tagged(4, 4))
    old.a.extra = extra
    tk.save({"model": old}, root)
    tk.restore({"model": new}, root)
    assert_same(new.a.extra, extra)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_torchs_own_migration_of_weight_norm_runs(root):
    old = saved({"model": nn.utils.weight_norm(nn.Linear(4, 4))}, root)["model"]
    new = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    assert lists(tk.restore({"model": new}, root)) == {}
    assert_same(new(torch.ones(4)), old(torch.ones(4)))


def test_a_module_without_values_restores(root):
    tk.save({"model": nn.ReLU()}, root)
    assert tk.restore({"model": nn.ReLU()}, root)


@pytest.mark.parametrize("is_hooked", [False, True])
def test_an_expanded_buffer_gets_memory_of_its_own(root, is_hooked):
    old, new = tied(), tied(is_hooked)
    old.register_buffer("ids", torch.arange(6).view(2, 3))
    new.register_buffer("ids", torch.arange(3).expand(2, 3))
    tk.save({"model": old}, root)
    tk.restore({"model": new}, root)
    assert_same(weights(new), weights(old))


def test_a_state_dict_that_is_patched_onto_a_module_and_gives_copies_is_loaded(tmp_path):
    def patched():
        model = net("a")
        model.state_dict = lambda: {key: value.clone() for key, value in nn.Module.state_dict(model).items()}
        return model

    stored, model = weights(saved({"model": patched()}, tmp_path)["model"]), patched()

    tk.restore({"model": model}, tmp_path)

    assert_same(weights(model), stored)
