"""Runs with other libraries. `python -m tests.released.libraries.samples FOLDER` wrote them with the first release."""

import sys
from itertools import islice
from pathlib import Path

import datasets
import lightning
import torch
from torch.utils.data import DataLoader

import tensorkeep as tk
from tensorkeep.integrations.lightning import CheckpointIO

TAKEN = 5


def stream(workers):
    rows = datasets.Dataset.from_dict({"n": range(60)}).to_iterable_dataset(num_shards=4)
    return DataLoader(rows.shuffle(seed=1, buffer_size=10, max_buffer_input_shards=1), 4, num_workers=workers)


class Line(lightning.LightningModule):
    """Its arithmetic is exact, so that it comes out the same on every machine."""

    def __init__(self, rate=0.5):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, _):
        return self.weight * batch.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.rate, momentum=0.5)


def fit(epochs, path=None):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", plugins=[CheckpointIO(blocking=True)], max_epochs=epochs, **quiet)
    trainer.fit(Line(), DataLoader(range(4), 2), ckpt_path=path)
    return trainer


def write(folder):
    for workers in (0, 2):
        loader = tk.resumable(stream(workers))
        batches = iter(loader)
        list(islice(batches, TAKEN))
        tk.save({"data": loader}, folder / f"stream-{workers}")
    fit(1).save_checkpoint(folder / "lightning")


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
