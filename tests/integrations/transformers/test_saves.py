import errno
import json
import os
import signal
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer, TrainerCallback

import tensorkeep as tk
from tensorkeep.integrations.transformers import CheckpointMixin, Trainer
from tensorkeep.integrations.transformers._folders import OutputFolder
from tests.cli.test_commands import run  # noqa: F401
from tests.integrations.transformers.parts import At, bytes_on_disk, gpt2, make, mixtral, names, steps, trained, values
from tests.training import assert_same, flip, frozen


def weights(model):
    return dict(frozen({"model": model})["model"])


def frozen_gpt2():
    model = gpt2()
    model.transformer.h.requires_grad_(False)
    return model


@pytest.mark.parametrize("model", [gpt2, frozen_gpt2, mixtral])
def test_a_checkpoint_opens_with_from_pretrained_and_has_the_weights_once(tmp_path, model):
    trainer = trained(tmp_path / "run", model=model, max_steps=2)
    trained(tmp_path / "stock", model=model, max_steps=2, kind=transformers.Trainer)
    folder, stock = tmp_path / "run/checkpoint-2", tmp_path / "stock/checkpoint-2"

    loaded, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)

    assert not any(report.values())
    assert_same(weights(loaded), weights(trainer.model))
    assert_same(dict(tk.load(folder, only="model")["model"]), weights(trainer.model))
    assert AutoTokenizer.from_pretrained(folder).mask_token == "[MASK]"
    assert set(names(stock)) - set(names(folder)) == {"optimizer.pt", "scheduler.pt", "rng_state.pth"}
    assert (folder / "trainer_state.json").read_text() == (stock / "trainer_state.json").read_text()
    size = sum(p.nbytes * (3 if p.requires_grad else 1) for p in trainer.model.parameters())
    assert bytes_on_disk(folder) - size < (folder / "model.safetensors").stat().st_size / 2 + 8192
    assert (folder / "model.safetensors").stat().st_nlink == 2
    assert_same(
        values(trained(tmp_path / "on", 1, folder.with_name("checkpoint-1"), model=model, max_steps=2)), values(trainer)
    )


def test_the_output_folder_is_listed_verified_and_picked_from_but_not_changed(root, run):  # noqa: F811
    trained(root, max_steps=1, kind=transformers.Trainer, save_steps=1)
    with pytest.warns(tk.CheckpointWarning, match="no position"):
        trainer = trained(root, resume=True, max_steps=3, save_steps=1)

    assert [line["step"] for line in run("ls", root, "--json").data] == [c.step for c in tk.checkpoints(root)] == [2, 3]
    assert [line["ok"] for line in run("verify", root, "--json").data] == [True, True]
    assert [tk.open(root, which=step).path for step in (1, 2)] == [f"{root}/checkpoint-{step}" for step in (1, 2)]
    assert_same(dict(tk.load(root, which=3, only="model")["model"]), weights(trainer.model))
    run("prune", root, "--keep", 1)
    assert run("rm", root, 2).code == 2 and len(list(root.glob("checkpoint-*/trainer_state.json"))) == 3


def test_the_best_checkpoint_is_exported_by_a_metric_of_its_evaluation(root, tmp_path, run):  # noqa: F811
    options = {"eval_strategy": "steps", "eval_steps": 2, "logging_steps": 1, "metric_for_best_model": "loss"}
    state = trained(root, max_steps=5, **options).state
    scores = {line["step"]: {"eval_loss": line["eval_loss"]} for line in state.log_history if "eval_loss" in line}

    assert {c.step: c.metrics for c in tk.checkpoints(root)} == {1: {}, 3: {}, 5: {}} | scores
    assert run("export", root, tmp_path / "best", "--to", "hf", "--which", "eval_loss:min").code == 0
    exported, best = map(AutoModelForMaskedLM.from_pretrained, (tmp_path / "best", state.best_model_checkpoint))
    assert_same(weights(exported), weights(best))
    losses = next(m["values"] for m in run("history", root, "--json").data["metrics"] if m["name"] == "loss")
    assert losses == [line["loss"] for line in state.log_history if "loss" in line]


def test_the_weights_file_is_the_stock_trainers(tmp_path):
    trained(tmp_path / "run", max_steps=1)
    trained(tmp_path / "stock", max_steps=1, kind=transformers.Trainer)

    assert_same(*(load_file(tmp_path / name / "checkpoint-1/model.safetensors") for name in ("run", "stock")))


def test_without_hard_links_the_weights_file_is_a_copy(root):
    with mock.patch("os.link", side_effect=OSError(errno.EPERM, "Operation not permitted")):
        trainer = trained(root, max_steps=1)

    assert_same(weights(AutoModelForMaskedLM.from_pretrained(root / "checkpoint-1")), weights(trainer.model))


def test_saving_a_model_over_a_checkpoint_does_not_damage_it(root):
    trainer = trained(root, max_steps=1)

    make(root, 1).model.save_pretrained(root / "checkpoint-1")

    assert_same(dict(tk.load(root / "checkpoint-1")["model"]), weights(trainer.model))


def test_training_goes_on_during_a_save_whose_folder_appears_only_when_whole(root):
    released, publish, seen = threading.Event(), OutputFolder.publish, {}

    def held(*args):
        assert released.wait(120)
        publish(*args)

    def look(_):
        seen.update(names=names(root), last=transformers.trainer_utils.get_last_checkpoint(root))
        released.set()

    trainer = make(root, max_steps=6, save_steps=3, callbacks=[At(5, look)])
    trainer.add_callback(At(3, lambda _: seen.update(weights=weights(trainer.model))))
    with mock.patch.object(OutputFolder, "publish", held):
        trainer.train()

    assert (seen["names"], seen["last"]) == (["_saving"], None)
    assert steps(root) == [3, 6]
    assert_same(weights(AutoModelForMaskedLM.from_pretrained(root / "checkpoint-3")), seen["weights"])


def test_a_failed_save_is_raised_and_prunes_nothing(root):
    trained(root, max_steps=1)
    rename = os.rename

    def full(source, target):
        if Path(target).name == "checkpoint-2":
            raise OSError(errno.ENOSPC, "No space left on device")
        rename(source, target)

    with mock.patch("os.rename", full), pytest.raises(tk.StorageError, match="checkpoint-2"):
        trained(root, 1, True, save_total_limit=1)

    assert steps(root) == [1]


def test_an_error_in_training_leaves_the_save_in_flight_durable(root):
    with pytest.raises(ZeroDivisionError):
        trained(root, callbacks=[At(3, lambda _: 1 / 0)])

    assert steps(root) == [1, 2]


def test_a_checkpoint_that_a_kill_left_between_two_renames_is_found(root):
    whole = trained(root, max_steps=2)
    (root / "_saving/replaced").mkdir(parents=True)
    (root / "checkpoint-2").rename(root / "_saving/replaced/checkpoint-2")
    (root / "_saving/checkpoint-2").mkdir()

    resumed = trained(root, 1, True, max_steps=3)

    assert resumed.state.log_history[: len(whole.state.log_history) - 1] == whole.state.log_history[:-1]
    assert steps(root) == [1, 2, 3]
    assert_same(dict(tk.load(root / "checkpoint-2")["model"]), weights(whole.model))


def test_a_second_trainer_cannot_write_to_the_same_folder(root):
    def intrude(_):
        with pytest.raises(tk.StorageError, match="another writer"):
            trained(root, 1, max_steps=1)

    trained(root, max_steps=3, callbacks=[At(2, intrude)])

    assert steps(root) == [1, 2, 3]


BEST = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score", "greater_is_better": True}
SCORES = {3: 2.0, 5: 1.0}


class Scored:
    def evaluate(self, *args, **kwargs):
        metrics = super().evaluate(*args, **kwargs) | {"eval_score": SCORES.get(self.state.global_step, 0.0)}
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics


@pytest.mark.parametrize(
    "options",
    [
        {"save_steps": 2, "save_total_limit": 2},
        {"save_steps": 0.5},
        {"save_strategy": "epoch"},
        {"save_strategy": "no"},
        {"save_strategy": "best", **BEST},
        {"save_total_limit": 3, "load_best_model_at_end": True, **BEST},
        {"save_total_limit": 1, "load_best_model_at_end": True, **BEST},
        {"save_total_limit": 2, "save_only_model": True, "load_best_model_at_end": True, **BEST},
    ],
    ids=lambda options: ",".join(f"{key}={value}" for key, value in options.items() if key not in BEST),
)
def test_the_arguments_mean_what_they_mean_to_the_stock_trainer(tmp_path, monkeypatch, options):
    found = []
    for name, kind in [("ours", Trainer), ("stock", transformers.Trainer)]:
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        trainer = trained("run", kind=type("Mine", (Scored, kind), {}), max_steps=7, **options)
        states = [json.loads(Path("run", name, "trainer_state.json").read_text()) for name in names("run")]
        best = [state["best_model_checkpoint"] for state in states]
        found.append([names("run"), best, trainer.state.best_model_checkpoint, weights(trainer.model)])

    assert_same(*found)


def test_a_damaged_best_model_is_an_error(root):
    trainer = make(root, kind=type("Mine", (Scored, Trainer), {}), max_steps=6, load_best_model_at_end=True, **BEST)
    trainer.add_callback(At(5, lambda _: flip(root / "checkpoint-3/model.safetensors")))

    with pytest.raises(tk.CorruptError, match="checkpoint-3"):
        trainer.train()


def test_save_only_model_stores_no_optimizer_and_a_resume_says_so(root):
    first = trained(root, max_steps=2, save_only_model=True)

    assert not {"optimizer", "scheduler"} & tk.load(root / "checkpoint-2").keys()
    with pytest.warns(tk.CheckpointWarning, match="only the model"):
        resumed = trained(root, 1, True, max_steps=2)
    assert_same(weights(resumed.model), weights(first.model))


def test_pruning_counts_only_whole_checkpoints_and_leaves_other_folders(root):
    trained(root, kind=transformers.Trainer, max_steps=3)
    (root / "checkpoint-3/trainer_state.json").unlink()
    (root / "checkpoint-best").mkdir()

    trained(root, save_steps=4, max_steps=4, save_total_limit=2)

    assert names(root) == ["checkpoint-2", "checkpoint-4", "checkpoint-best"]


def test_a_callbacks_state_is_restored(tmp_path):
    def run(folder, resume=None):  # noqa: F811
        options = BEST | {"metric_for_best_model": "loss", "greater_is_better": False}
        stopper = transformers.EarlyStoppingCallback(early_stopping_patience=4, early_stopping_threshold=100)
        return trained(folder, 0, resume, callbacks=[stopper], restore_callback_states_from_checkpoint=True, **options)

    assert run(tmp_path / "whole").state.global_step == 5
    assert run(tmp_path / "resumed", tmp_path / "whole/checkpoint-3").state.global_step == 5


def test_on_save_finds_the_folder_whole_and_its_files_stay(root):
    class Uploader(TrainerCallback):
        def on_save(self, args, state, control, model, **kwargs):
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            assert_same(weights(AutoModelForMaskedLM.from_pretrained(folder)), weights(model))
            (folder / "uploaded").touch()

    trained(root, max_steps=2, callbacks=[Uploader()])
    trained(root, max_steps=1)

    assert len(list(root.glob("*/uploaded"))) == 2


def test_a_subclass_may_add_files_to_the_folder(root):
    class Mine(Trainer):
        def _save_optimizer_and_scheduler(self, folder):
            super()._save_optimizer_and_scheduler(folder)
            Path(folder, "during").touch()

        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            (root / f"checkpoint-{self.state.global_step}/after").touch()

    trained(root, kind=Mine, max_steps=1)

    assert {"during", "after"} < set(names(root / "checkpoint-1"))


def test_a_subclass_that_swaps_the_weights_to_save_them_gets_its_own_file(tmp_path):
    class Averaging(Trainer):
        def save_model(self, *args, **kwargs):
            bias = self.model.cls.predictions.bias.data
            own = bias.clone()
            bias.fill_(7)
            super().save_model(*args, **kwargs)
            bias.copy_(own)

    whole = trained(tmp_path / "whole", kind=Averaging, max_steps=2)

    assert (AutoModelForMaskedLM.from_pretrained(tmp_path / "whole/checkpoint-1").cls.predictions.bias == 7).all()
    resumed = trained(tmp_path / "resumed", 1, tmp_path / "whole/checkpoint-1", kind=Averaging, max_steps=2)
    assert_same(values(resumed), values(whole))


def test_the_hub_gets_whole_folders(root):
    pushed = []

    def push(self, folder):
        pushed.append((Path(folder), {"model.safetensors", "manifest.json"} < set(names(folder))))

    with (
        mock.patch.object(transformers.Trainer, "init_hf_repo"),
        mock.patch.object(transformers.Trainer, "_push_from_checkpoint", push),
    ):
        trained(root, max_steps=2, push_to_hub=True)

    assert pushed == [(root / "checkpoint-1", True), (root / "checkpoint-2", True)]


@pytest.mark.parametrize(
    "options", [{"save_steps": 100}, {"save_steps": 3}, {"enable_jit_checkpoint": True, "save_strategy": "no"}]
)
def test_sigterm_saves_the_step_and_exits(tmp_path, options):
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with pytest.raises(tk.Preempted) as caught:
            trained(tmp_path / "run", callbacks=[At(3, lambda _: signal.raise_signal(signal.SIGTERM))], **options)
        assert "enable_jit_checkpoint" in options or signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, handler)

    assert (caught.value.code, steps(tmp_path / "run")) == (143, [3])
    assert_same(values(trained(tmp_path / "run", 1, True)), values(trained(tmp_path / "whole", save_strategy="no")))


def test_a_run_without_saves_leaves_the_signals_alone(root):
    handlers = []

    trained(root, max_steps=1, save_strategy="no", callbacks=[At(1, lambda _: handlers.append(signal.getsignal(15)))])

    assert handlers == [signal.getsignal(15)]


def test_a_plain_module_with_tied_weights_is_saved_and_resumed(tmp_path):
    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = torch.nn.Embedding(64, 8), torch.nn.Linear(8, 64)
            self.head.weight, self.norm = self.embed.weight, torch.nn.BatchNorm1d(8)
            self.config = transformers.BertConfig()

        def forward(self, input_ids, labels, **others):
            logits = self.head(self.norm(self.embed(input_ids.flatten())))
            return {"loss": torch.nn.functional.cross_entropy(logits, labels.flatten())}

    whole = trained(tmp_path / "whole", model=Plain, max_steps=3)

    assert_same(load_file(tmp_path / "whole/checkpoint-3/model.safetensors"), weights(whole.model))
    resumed = trained(tmp_path / "resumed", 1, tmp_path / "whole/checkpoint-1", model=Plain, max_steps=3)
    assert_same(values(resumed), values(whole))


def test_the_mixin_in_the_wrong_place_is_refused():
    with pytest.raises(TypeError, match="must come before"):
        type("Mine", (transformers.Seq2SeqTrainer, CheckpointMixin), {})


def test_a_folder_that_is_spelled_with_dots_has_the_weights_once(tmp_path):
    (tmp_path / "code").mkdir()

    trained(tmp_path / "code/../run", max_steps=1)

    assert (tmp_path / "run/checkpoint-1/model.safetensors").stat().st_nlink == 2


def test_an_evaluator_follows_the_trainer_and_outlasts_its_rotation(tmp_path):
    following, held, wanted = tk.follow(tmp_path, timeout=120), [], []

    def take(control):
        held.append(next(following))

    callbacks = [At(1, lambda _: wanted.append(weights(trainer.model))), At(2, take)]
    trainer = make(tmp_path, model=gpt2, max_steps=4, save_total_limit=1, callbacks=callbacks)
    trainer.train()

    assert steps(tmp_path) == [4]
    model = gpt2()
    assert tk.restore({"model": model}, held[0]).step == 1
    assert_same(weights(model), wanted[0])
    assert next(following).step == 4
