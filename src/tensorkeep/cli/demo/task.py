"""A small transformer that learns to write Python, a byte at a time, from the standard library."""

import inspect
import random
import typing

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from tensorkeep.cli.demo.messages import Settings

WORKERS = 2
_CONTEXT = 64
_BATCH = 6
_BYTE_VALUES = 256


class TextWindows(Dataset[Tensor]):
    """Windows on the source of `typing`. Each is shifted at random, so workers' generators matter too."""

    def __init__(self, windows: int) -> None:
        self._text = inspect.getsource(typing).encode()
        self._windows = windows

    def __len__(self) -> int:
        return self._windows

    def __getitem__(self, index: int) -> Tensor:
        stride = (len(self._text) - _CONTEXT) // self._windows
        start = index * stride + random.randrange(stride)
        return torch.tensor(list(self._text[start : start + _CONTEXT + 1]))


class Transformer(nn.Module):
    """A causal language model over bytes."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.embed = nn.Embedding(_BYTE_VALUES, settings.width)
        self.position = nn.Parameter(torch.zeros(_CONTEXT, settings.width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                settings.width, 4, 4 * settings.width, dropout=0.1, batch_first=True, norm_first=True
            )
            for _ in range(settings.layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(settings.width), nn.Linear(settings.width, _BYTE_VALUES))

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of guessing each byte from those before it."""
        x = self.embed(windows[:, :-1]) + self.position
        mask = nn.Transformer.generate_square_subsequent_mask(_CONTEXT)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), windows[:, 1:].flatten())


def batches(settings: Settings) -> DataLoader[Tensor]:
    text = TextWindows(settings.batches_per_epoch * _BATCH)
    return DataLoader(text, batch_size=_BATCH, shuffle=True, num_workers=WORKERS)
