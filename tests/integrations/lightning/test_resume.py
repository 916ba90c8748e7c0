"""A fit with dropout, shuffling and validation, resumed from every moment at which Lightning can save."""

import random
import signal

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import tensorkeep as tk
from tensorkeep.integrations.lightning import CheckpointIO
from tests.data.parts import LOADERS, WORKERS, Noisy, OwnNoise, seed_all, seeded
from tests.data.training import digest

pytestmark = pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning", "error:You're resuming")


class Model(lightning.LightningModule):
    """Its `log_` has an entry for each step and validation."""

    def __init__(self, loader, validation_workers="none", monitor="score"):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1)).double()
        self.make_loader, self.validation_workers, self.monitor, self.log_ = loader, validation_workers, monitor, []

    def training_step(self, batch, index):
        batch = torch.cat(batch) if isinstance(batch, list) else batch
        loss = self.layers(batch).square().mean()
        self.log("loss", loss.detach() + 100 * self.current_epoch, on_step=False, on_epoch=True, batch_size=1)
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        self.log_.append((self.current_epoch, index, self.global_step, rate, digest(batch, loss)))
        return loss

    def validation_step(self, batch, _):
        # It gets worse, so the scheduler acts in each epoch.
        self.log("score", float(self.global_step))
        if not self.trainer.sanity_checking:
            self.log_.append(("validation", self.global_step))

    def on_train_epoch_start(self):
        self.log_.append(("epoch", torch.rand(()).item()))

    def train_dataloader(self):
        return self.make_loader()

    def val_dataloader(self):
        return DataLoader(Noisy(2), 2, **WORKERS[self.validation_workers])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [
            {"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step"},
            {"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.8), "interval": "epoch"},
            {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, patience=0), "monitor": self.monitor},
        ]


class SaveAt(Callback):
    """Saves in the given hooks. `saved` has the length of the log for each path."""

    def __init__(self, folder, *hooks):
        self.folder, self.saved = folder, {}
        for hook in hooks:
            setattr(self, hook, self.save)

    def save(self, trainer, module, *_):
        is_between = trainer.fit_loop.epoch_loop.batch_progress.current.ready % trainer.accumulate_grad_batches
        if not trainer.sanity_checking and (self.saves_between or not is_between):
            trainer.save_checkpoint(path := self.folder / f"{len(self.saved)}.ckpt")
            self.saved[path] = len(module.log_)

    saves_between = False


HOOKS = ("on_train_epoch_start", "on_train_batch_end", "on_validation_start", "on_validation_end", "on_train_epoch_end")


def fit(model, path=None, *, seed=0, ours=True, callbacks=(), plugins=(), **options):
    seed_all(seed)
    model = model()
    options = {"max_epochs": 3, "enable_checkpointing": False, **options}
    trainer = lightning.Trainer(
        accelerator="cpu",
        plugins=[*plugins, *([CheckpointIO()] if ours else [])],
        callbacks=list(callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(model, ckpt_path=path)
    return trainer, [*model.log_, digest(*model.parameters())]


def model_of(name, workers="none", **options):
    return lambda: Model(lambda: LOADERS[name](**WORKERS[workers]), **options)


def assert_resumes_everywhere(root, model, stride=1, **options):
    _, wanted = fit(model, ours=False, **options)
    saver = SaveAt(root, *HOOKS)
    assert fit(model, callbacks=[saver], **options)[1] == wanted
    assert len(saver.saved) > 12
    for path, done in list(saver.saved.items())[1::stride]:
        assert fit(model, path, seed=1, **options)[1] == wanted[done:], f"{path.name}, after {wanted[done - 1]}"


@pytest.mark.parametrize(
    ("model", "stride", "options"),
    [
        (model_of("shuffle"), 1, {}),
        (model_of("iterable"), 3, {"val_check_interval": 3}),
        (model_of("marked"), 5, {}),
        (model_of("lazy"), 5, {"limit_train_batches": 4, "accumulate_grad_batches": 2, "val_check_interval": 2}),
        (model_of("distributed", "two"), 7, {}),
        (model_of("shuffle", "persistent", validation_workers="persistent"), 7, {}),
        (model_of("reshuffling"), 3, {"reload_dataloaders_every_n_epochs": 2, "limit_train_batches": 3}),
        (lambda: Model(lambda: tk.resumable(LOADERS["torchdata"]())), 7, {}),
        (lambda: Model(lambda: [LOADERS["shuffle"](), LOADERS["distributed"]()]), 5, {}),
        (lambda: Model(lambda: [LOADERS["iterable"](), DataLoader(Noisy(5), 3, shuffle=True)]), 2, {}),
    ],
)
def test_a_fit_resumed_at_any_moment_is_the_fit_without_the_plug_in(root, model, stride, options):
    assert_resumes_everywhere(root, model, stride, **options)


class LateNoise:
    """Makes its generator for the first batch, as Transformers' collators do."""

    rng = None

    def __call__(self, samples):
        self.rng = self.rng or random.Random(4)
        return torch.stack(samples) + self.rng.random()


class RandomlyValidated(Model):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def val_dataloader(self):
        return DataLoader(OwnNoise(), 6, shuffle=True, generator=seeded(), collate_fn=LateNoise())

    def validation_step(self, batch, index):
        super().validation_step(batch, index)
        if not self.trainer.sanity_checking:
            self.log_.append(("validated on", digest(batch)))


@pytest.mark.parametrize(
    "options", [{}, {"check_val_every_n_epoch": 2, "max_epochs": 4}, {"reload_dataloaders_every_n_epochs": 2}]
)
def test_the_generators_of_a_validation_loader_go_on(root, options):
    assert_resumes_everywhere(root, lambda: RandomlyValidated(LOADERS["shuffle"]), 4, **options)


class Stop(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == self.step


@pytest.mark.parametrize(
    ("name", "how"), [("iterable", "max_steps"), ("shuffle", "should_stop"), ("shuffle", "ModelCheckpoint")]
)
def test_a_fit_that_is_stopped_again_and_again_ends_with_the_same_weights(root, name, how):
    model, path = model_of(name), None
    for step in (2, 4, 5, 6, 11):
        options = {"max_steps": step} if how != "should_stop" else {"callbacks": [Stop(step)]}
        if how == "ModelCheckpoint":
            keep = ModelCheckpoint(root, every_n_train_steps=1, save_last=True)
            fit(model, "last" if path else None, seed=step - 2, callbacks=[keep], enable_checkpointing=True, **options)
            path = root / "last.ckpt"
        else:
            trainer, _ = fit(model, path, seed=step - 2, **options)
            trainer.save_checkpoint(path := root / f"{step}.ckpt")
            trainer.strategy.checkpoint_io.wait()
        assert tk.open(path).step == step

    assert fit(model, path, seed=1)[1][-1] == fit(model, ours=False)[1][-1]


def stopped(root, model, hook="on_train_batch_end", **options):
    """A checkpoint from the first epoch's second batch."""
    saver = SaveAt(root, hook)
    saver.saves_between = True
    fit(model, callbacks=[saver], max_epochs=1, **options)
    return list(saver.saved)[1]


def over(size, batch_size=3):
    return lambda: Model(lambda: DataLoader(Noisy(size), batch_size))


@pytest.mark.parametrize(
    ("saved", "resumed", "options", "reason"),
    [
        (over(11), over(12), {}, "dataset of 11 samples"),
        (over(11), over(11, 2), {}, "an epoch had 4 batches"),
        (over(11), over(11), {"accumulate_grad_batches": 4}, "holds no gradients"),
        (model_of("shuffle", monitor="loss"), model_of("shuffle", monitor="loss"), {}, "a scheduler follows loss"),
        (model_of("torchdata"), model_of("torchdata"), {}, r"wrap it in tk\.resumable"),
    ],
)
def test_what_is_not_exact_goes_on_to_the_end_with_a_warning(root, saved, resumed, options, reason):
    path = stopped(root, saved, **options)
    with pytest.warns(tk.CheckpointWarning, match=reason):
        trainer, log = fit(resumed, path, **options)
    assert (log[0][:2], trainer.current_epoch) == ((0, 2), 3)


def test_a_save_in_the_middle_of_a_step_is_told_and_the_next_batch_follows(root):
    path = stopped(root, model_of("shuffle"), "on_before_backward")
    with pytest.warns(tk.CheckpointWarning, match="middle of a step"):
        assert fit(model_of("shuffle"), path)[1][0][:3] == (0, 2, 1)


def test_a_scheduler_that_follows_a_training_metric_is_exact_from_an_epochs_last_batch_on(root):
    model = model_of("shuffle", monitor="loss")
    saver = SaveAt(root, *HOOKS)
    _, wanted = fit(model, callbacks=[saver])
    at_the_end = {
        path: done for path, done in saver.saved.items() if wanted[done - 1][:2] in ((1, 3), ("validation", 8))
    }
    assert len(at_the_end) == 5
    for path, done in at_the_end.items():
        assert fit(model, path, seed=1)[1] == wanted[done:]


def test_without_its_entry_a_checkpoint_resumes_as_in_lightning(root):
    class Afresh(Model):
        def on_load_checkpoint(self, checkpoint):
            del checkpoint["loops"]["fit_loop"]["state_dict"]["tensorkeep"]

    path = stopped(root, model_of("shuffle"))
    with pytest.warns(UserWarning, match="You're resuming"):
        _, ours = fit(lambda: Afresh(LOADERS["shuffle"]), path, seed=1)
        _, theirs = fit(model_of("shuffle"), tk.export(path, root / "file.ckpt", to="torch"), seed=1, ours=False)
    assert ours == theirs


def test_a_fit_that_sigterm_has_ended_goes_on_from_the_save_on_the_exception(root):
    class Signal(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 6:
                signal.raise_signal(signal.SIGTERM)

    keep = ModelCheckpoint(root, save_last=True, save_on_exception=True)
    with pytest.raises(SystemExit):
        fit(model_of("shuffle"), callbacks=[Signal(), keep], enable_checkpointing=True)

    _, log = fit(model_of("shuffle"), root / "last.ckpt", seed=1)
    assert log[0][:3] == (1, 2, 6)
    assert log == fit(model_of("shuffle"), ours=False)[1][-len(log) :]


def test_the_tuner_leaves_no_place_behind_for_the_fit(root):
    def tuned(ours):
        seed_all(0)
        model = model_of("shuffle")()
        model.lr = 0.1
        plugins = [CheckpointIO()] * ours
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, plugins=plugins, default_root_dir=root, logger=False
        )
        for _ in range(2):
            Tuner(trainer).lr_find(model, num_training=3)
        trainer.fit(model)
        return model.log_

    assert tuned(True) == tuned(False)


def test_the_trainer_shows_the_loader_that_it_was_given():
    class Looking(Callback):
        def on_train_batch_end(self, trainer, *_):
            seen.append(type(trainer.train_dataloader))

    seen = []
    fit(model_of("shuffle"), callbacks=[Looking()], max_epochs=1)
    assert seen == [DataLoader] * 4
