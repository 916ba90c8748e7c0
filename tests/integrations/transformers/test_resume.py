import shutil
import warnings
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import tensorkeep as tk
from tensorkeep.integrations.transformers import CheckpointMixin, Trainer
from tests.integrations.transformers.parts import At, Stream, bert, gpt2, make, mixtral, samples, steps, trained, values
from tests.training import assert_same, flip, frozen


class Draws(transformers.TrainerCallback):
    def on_train_begin(self, *args, **kwargs):
        torch.rand(1)

    on_epoch_begin = on_epoch_end = on_train_begin


def end_epoch(control):
    control.should_epoch_stop = True


# Each with the steps to resume from. Step 6 is the last of an epoch, and step 9 the last of all.
SET_UPS = {
    "plain": (dict, [2, 6, 7, 9]),
    "workers": (lambda: {"dataloader_num_workers": 2}, [2, 6]),
    "persistent workers that also evaluate": (
        lambda: {
            "dataloader_num_workers": 1,
            "dataloader_persistent_workers": True,
            "eval_strategy": "steps",
            "eval_steps": 2,
        },
        [3, 6],
    ),
    "evaluation after the save": (lambda: {"eval_strategy": "epoch"}, [6]),
    "epochs": (lambda: {"save_strategy": "epoch", "eval_strategy": "epoch", "callbacks": [Draws()]}, [6, 9]),
    "callbacks that draw": (lambda: {"callbacks": [Draws()], "restore_callback_states_from_checkpoint": True}, [3, 6]),
    "an epoch that is cut short": (lambda: {"callbacks": [At(3, end_epoch)]}, [3, 5]),
    "grouped by length": (lambda: {"train_sampling_strategy": "group_by_length"}, [2, 7]),
    "a stream": (lambda: {"data": Stream(10), "callbacks": [Draws()]}, [2, 3, 7]),
    "a stream that each epoch shuffles anew": (
        lambda: {"data": datasets.Dataset.from_list(samples(22)).to_iterable_dataset(4).shuffle(1, buffer_size=5)},
        [6, 8],
    ),
    "noisy embeddings": (lambda: {"neftune_noise_alpha": 5.0, "optim": "adafactor", "bf16": True}, [2]),
}


@pytest.mark.parametrize("name", SET_UPS)
def test_a_resumed_run_is_the_unbroken_one_bit_for_bit(tmp_path, name):
    given, stops = SET_UPS[name]

    def options():
        return {"save_steps": 100} | given()

    first = make(tmp_path / "whole", **options())
    for stop in stops if first.args.save_strategy == "steps" else ():
        first.add_callback(At(stop, lambda control: setattr(control, "should_save", True)))
    first.train()
    whole = values(first)
    assert_same(whole, values(trained(tmp_path / "stock", kind=transformers.Trainer, **options())))

    for stop in stops:
        with warnings.catch_warnings(action="error", category=tk.CheckpointWarning):
            resumed = trained(tmp_path / str(stop), 1, tmp_path / f"whole/checkpoint-{stop}", **options())
        assert_same(values(resumed), whole)


def test_the_stock_trainer_is_not_exact_in_this_set_up(root):
    whole = trained(root, kind=transformers.Trainer, save_steps=4)
    resumed = trained(root, 0, str(root / "checkpoint-4"), kind=transformers.Trainer, save_steps=4)

    assert values(resumed)["losses"][-1] != values(whole)["losses"][-1]


def test_a_run_that_is_resumed_twice_and_given_more_steps_goes_on_in_its_epoch(tmp_path):
    options = {"lr_scheduler_type": "constant", "save_strategy": "epoch"}
    for most, resume in [(2, None), (4, True), (9, True)]:
        resumed = trained(tmp_path / "parts", most if resume else 0, resume, max_steps=most, **options)

    assert_same(values(resumed), values(trained(tmp_path / "whole", **options)))


def test_train_loss_is_the_mean_of_the_steps_of_this_call(tmp_path):
    each = trained(tmp_path / "each", logging_steps=1, save_strategy="no").state.log_history
    trained(tmp_path / "run", save_steps=3)

    output = make(tmp_path / "resumed", 1, save_strategy="no").train(tmp_path / "run/checkpoint-3")

    assert output.training_loss == pytest.approx(sum(line["loss"] for line in each[3:9]) / 6)


class Recording(Trainer):
    def training_step(self, model, inputs, *args):
        vars(self).setdefault("seen", []).extend(map(tuple, inputs["labels"].tolist()))
        return super().training_step(model, inputs, *args)


@pytest.mark.parametrize(("size", "accumulation"), [(3, 2), (1, 3), (2, 3), (7, 1)])
def test_with_another_batch_size_each_sample_of_the_epoch_comes_once(root, size, accumulation):
    options = {"kind": Recording, "model": gpt2, "max_steps": 50, "save_steps": 2}
    first = trained(root, callbacks=[At(2, lambda control: setattr(control, "should_training_stop", True))], **options)

    sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    second = make(root, 1, **options | sizes)
    second.add_callback(type("Stop", (transformers.TrainerCallback,), {"on_epoch_end": stop_training})())
    second.train(resume_from_checkpoint=True)

    assert sorted(first.seen + second.seen) == sorted(tuple(sample["input_ids"]) for sample in samples(22))


def stop_training(self, args, state, control, **kwargs):
    control.should_training_stop = True


def test_ignore_data_skip_begins_the_epoch_again(root):
    first = trained(root, kind=Recording, model=gpt2, max_steps=2)
    second = trained(root, 1, True, kind=Recording, model=gpt2, max_steps=4, ignore_data_skip=True)

    assert len(first.seen) == len(second.seen) == 8
    assert second.state.epoch == first.state.epoch


def test_a_loader_that_is_not_prepared_is_skipped_through_with_a_warning(tmp_path):
    class Own(Trainer):
        prepares = False

        def get_train_dataloader(self):
            loader = DataLoader(self.train_dataset, 2, collate_fn=self.data_collator)
            return self.accelerator.prepare(loader) if self.prepares else loader

    trained(tmp_path / "a", kind=Own, max_steps=2)
    with pytest.warns(tk.CheckpointWarning, match="accelerator.prepare"):
        assert trained(tmp_path / "a", 1, True, kind=Own, max_steps=4).state.epoch == 8 / 11

    Own.prepares = True
    whole = trained(tmp_path / "b", kind=Own, max_steps=3)
    assert_same(values(trained(tmp_path / "c", 1, tmp_path / "b/checkpoint-2", kind=Own, max_steps=3)), values(whole))


def optimizer_file(folder):
    return next(file for file in folder.glob("*.safetensors") if file.stat().st_nlink == 1)


DAMAGE = {
    "weights": lambda folder: flip(folder / "model.safetensors"),
    "optimizer": lambda folder: flip(optimizer_file(folder)),
    "a lost file": lambda folder: optimizer_file(folder).unlink(),
    "index": lambda folder: flip(next(folder.glob("*.index"))),
    "manifest": lambda folder: [file.unlink() for file in (folder / "manifest.json", *folder.glob("*.manifest*"))],
    "trainer state": lambda folder: (folder / "trainer_state.json").write_text('{"best'),
    "empty": lambda folder: (shutil.rmtree(folder), folder.mkdir()),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_resume_passes_over_a_damaged_checkpoint(root, name):
    options = {"neftune_noise_alpha": 5.0, "save_steps": 4}
    whole = trained(root, **options)
    shutil.rmtree(root / "checkpoint-9")
    DAMAGE[name](root / "checkpoint-8")

    if name != "empty":
        with pytest.raises(tk.CorruptError, match="checkpoint-8"):
            trained(root, 1, str(root / "checkpoint-8"), **options)
    with pytest.warns(tk.CheckpointWarning, match="Took .*checkpoint-4 and passed over .*checkpoint-8"):
        resumed = trained(root, 1, True, **options)

    assert_same(values(resumed), values(whole))
    assert steps(root) == [4, 8, 9]
    assert tk.load(root / "checkpoint-8")["progress"]["epoch"] == 1


def test_without_a_good_checkpoint_nothing_starts_afresh(root):
    with pytest.raises(ValueError, match="No valid checkpoint"):
        trained(root, resume=True)
    trained(root, max_steps=2)
    for step in (1, 2):
        DAMAGE["optimizer"](root / f"checkpoint-{step}")

    with pytest.raises(tk.CorruptError, match=r"Every checkpoint .*checkpoint-2.*checkpoint-1"):
        trained(root, resume=True)


def test_nan_is_passed_over_and_prunes_no_healthy_checkpoint(root):
    trainer = make(root, max_steps=5, save_total_limit=1)
    trainer.add_callback(At(3, lambda _: trainer.model.cls.predictions.bias.data.fill_(torch.nan)))
    with pytest.warns(tk.CheckpointWarning, match="NaN"):
        trainer.train()
    assert steps(root) == [2, 5]

    with pytest.warns(tk.CheckpointWarning, match="checkpoint-2 .*checkpoint-5 has NaN"):
        resumed = trained(root, 1, True, max_steps=4, save_total_limit=2)

    assert all(parameter.isfinite().all() for parameter in resumed.model.parameters())
    assert steps(root) == [3, 4, 5]


def test_a_checkpoint_that_lacks_a_file_does_not_stand_in_for_the_last_without_nan(root):
    trained(root, max_steps=2)
    trainer = make(root, max_steps=3, save_total_limit=1)

    def spoil(_):
        next((root / "checkpoint-2").glob("*-0-1.safetensors")).unlink()
        trainer.model.cls.predictions.bias.data.fill_(torch.nan)

    trainer.add_callback(At(3, spoil))
    with pytest.warns(tk.CheckpointWarning, match="NaN"):
        trainer.train(resume_from_checkpoint=True)

    assert steps(root) == [1, 3]


STOCK_DAMAGE = {
    "killed": lambda folder: (folder / "trainer_state.json").unlink(),
    "short optimizer": lambda folder: (folder / "optimizer.pt").write_bytes(b"PK"),
    "short weights": lambda folder: (folder / "model.safetensors").write_bytes(b""),
}


@pytest.mark.parametrize("name", STOCK_DAMAGE)
def test_a_run_of_the_stock_trainer_goes_on_as_it_would_there(tmp_path, name):
    trained(tmp_path / "run", kind=transformers.Trainer, max_steps=3)
    source = str(tmp_path / "run/checkpoint-2")
    wanted = trained(tmp_path / "stock", 1, source, kind=transformers.Trainer, max_steps=5)
    STOCK_DAMAGE[name](tmp_path / "run/checkpoint-3")

    with pytest.warns(tk.CheckpointWarning, match=r"checkpoint-2 and passed over|has no position") as told:
        switched = trained(tmp_path / "run", 1, True, max_steps=5)

    assert sum(warning.category is tk.CheckpointWarning for warning in told) == 2
    assert_same(values(switched), values(wanted))
    assert not (tmp_path / "run/checkpoint-3/optimizer.pt").exists()
    assert_same(values(trained(tmp_path / "again", 2, tmp_path / "run/checkpoint-3", max_steps=5)), values(wanted))


def test_experts_that_the_stock_trainer_has_saved_one_by_one_are_loaded(tmp_path):
    whole = trained(tmp_path / "stock", kind=transformers.Trainer, model=mixtral, max_steps=3, data_seed=5)
    assert any(".experts.0." in key for key in load_file(tmp_path / "stock/checkpoint-2/model.safetensors"))

    with pytest.warns(tk.CheckpointWarning, match="has no position"):
        resumed = trained(tmp_path / "run", 1, tmp_path / "stock/checkpoint-2", model=mixtral, max_steps=3, data_seed=5)

    assert_same(values(resumed)["model"], values(whole)["model"])


def test_a_damaged_checkpoint_gives_way_to_one_of_the_stock_trainer(root):
    trained(root, kind=transformers.Trainer, max_steps=2)
    wanted = values(trained(root, 1, True, max_steps=3))
    DAMAGE["optimizer"](root / "checkpoint-3")

    with pytest.warns(tk.CheckpointWarning, match="checkpoint-2 and passed over"):
        assert_same(values(trained(root, 1, True, max_steps=3)), wanted)


def test_another_model_is_refused(root):
    trained(root, max_steps=1)

    def wider():
        model = bert()
        model.resize_token_embeddings(80, mean_resizing=False)
        return model

    with pytest.raises(tk.MismatchError, match="word_embeddings"):
        trained(root, resume=True, model=wider)


def test_scripts_may_load_a_checkpoint_by_hand(root):
    first, second = trained(root, max_steps=1), make(root, 1)

    second._load_from_checkpoint(str(root / "checkpoint-1"))

    assert_same(frozen({"model": second.model}), frozen({"model": first.model}))


@pytest.mark.parametrize("is_mixin_first", [True, False])
@pytest.mark.parametrize(
    ("save", "load"),
    [
        ("_save", "_load_from_checkpoint"),
        ("_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"),
        ("_save_scaler", "_load_scaler"),
        ("_save_rng_state", "_load_rng_state"),
    ],
)
def test_what_a_subclass_saves_and_loads_itself_comes_back(root, save, load, is_mixin_first):
    seen = {}

    def saving(self, folder, **options):
        getattr(super(own, self), save)(folder, **options)
        Path(folder, "step").write_text(str(self.state.global_step))

    def loading(self, folder):
        getattr(super(own, self), load)(folder)
        seen.update(step=Path(folder, "step").read_text(), bias=self.model.cls.predictions.bias.detach().clone())

    own = type("Own", (transformers.Trainer if is_mixin_first else Trainer,), {save: saving, load: loading})
    kind = type("Mine", (CheckpointMixin, own), {}) if is_mixin_first else own
    whole = trained(root, kind=kind, max_steps=3)
    flip(next((root / "checkpoint-3").glob("*-0-0.safetensors")))

    with pytest.warns(tk.CheckpointWarning, match="checkpoint-2 and passed over"):
        assert_same(values(trained(root, 1, True, kind=kind, max_steps=3)), values(whole))
    assert seen["step"] == "2"
    if load == "_load_from_checkpoint":
        assert_same(seen["bias"], tk.load(root / "checkpoint-2")["model"]["cls.predictions.bias"])


def test_a_resume_that_is_left_to_the_stock_code_says_that_it_lacks_the_optimizer(root):
    trained(root, max_steps=1)
    second = make(root, 1)

    with pytest.warns(tk.CheckpointWarning, match="optimizer starts afresh"):
        second._load_optimizer_and_scheduler(str(root / "checkpoint-1"))


def test_an_output_dir_is_read_as_its_newest_checkpoint_whichever_trainer_wrote_that(root):
    trained(root, kind=transformers.Trainer, max_steps=1)
    with pytest.warns(tk.CheckpointWarning, match="has no position"):
        wanted = frozen({"model": trained(root, 1, True, max_steps=3).model})

    state = {"model": bert()}
    with warnings.catch_warnings(action="error", category=tk.CheckpointWarning):
        assert tk.restore(state, root).step == tk.open(root).step == 3
        assert [tk.restore({"model": bert()}, root, which=step).step for step in (1, 2)] == [1, 2]
    assert_same(frozen(state), wanted)
    DAMAGE["weights"](root / "checkpoint-3")
    with pytest.raises(tk.CorruptError, match=r"checkpoint-3.*an older checkpoint"):
        tk.restore(state, root)
