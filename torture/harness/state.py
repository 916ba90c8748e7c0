"""A small training state whose every bit follows from its step, so that any process can check a restore."""

import functools
from typing import Any

import torch

# 1.1 MiB a matrix: several chunks, and large enough for direct I/O and for a mirror to link.
_WIDTH = 544


@functools.cache
def _noise() -> torch.Tensor:
    return torch.rand(_WIDTH * _WIDTH, generator=torch.Generator().manual_seed(0)) + 1


def _values(like: torch.Tensor, place: int, step: int) -> torch.Tensor:
    """Never zero, and different at each element for each step and each place in the state."""
    return (_noise()[: like.numel()] + (16 * step + place)).view(like.shape)


def _same(found: object, wanted: torch.Tensor) -> bool:
    if not isinstance(found, torch.Tensor) or found.dtype != wanted.dtype:
        return False
    return torch.equal(found.detach().view(torch.int32), wanted.view(torch.int32))


class Progress:
    """The plain values."""

    def __init__(self, step: int) -> None:
        self.values: dict[str, Any] = {"step": step, "loss": 1 / (step + 3), "phase": f"after step {step}"}

    def state_dict(self) -> dict[str, Any]:
        return dict(self.values)

    def load_state_dict(self, values: dict[str, Any]) -> None:
        self.values = dict(values)


class State:
    """A frozen layer, a trained one with AdamW, and plain values. It starts blank, as before a restore."""

    def __init__(self) -> None:
        layers = {name: torch.nn.Linear(_WIDTH, _WIDTH, device="meta") for name in ("frozen", "trained")}
        self.model = torch.nn.ModuleDict(layers).to_empty(device="cpu")
        for parameter in self.model.parameters():
            parameter.detach().zero_()
        self.model["frozen"].requires_grad_(False)
        self.optimizer = torch.optim.AdamW(self.model["trained"].parameters())
        self.progress = Progress(0)

    def entries(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer, "progress": self.progress}

    def set(self, step: int) -> None:
        """Become the state after `step`, which counts from 1. Tensors change in place, as in training."""
        for parameter in self.model["trained"].parameters():
            if not self.optimizer.state[parameter]:
                moments = {name: torch.empty_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                self.optimizer.state[parameter] = {"step": torch.zeros(()), **moments}
        for live, wanted in self._tensors(step):
            live.detach().copy_(wanted)
        self.optimizer.param_groups[0]["lr"] = 1 / step
        self.progress.values = Progress(step).values

    def step(self) -> int | None:
        """The step that this is the state of, bit for bit. `None` if it is that of no step."""
        step = self.progress.values.get("step")
        if not isinstance(step, int) or step < 1:
            return None
        is_plain_right = self.progress.values == Progress(step).values
        is_plain_right &= self.optimizer.param_groups[0]["lr"] == 1 / step
        return step if is_plain_right and all(_same(*pair) for pair in self._tensors(step)) else None

    def _tensors(self, step: int) -> list[tuple[Any, torch.Tensor]]:
        """Each live tensor, and what it holds after `step`."""
        pairs: list[tuple[Any, torch.Tensor]] = []
        for parameter in self.model["frozen"].parameters():
            pairs.append((parameter, _values(parameter, len(pairs), 0)))
        for parameter in self.model["trained"].parameters():
            kept = self.optimizer.state.get(parameter, {})
            for live in (parameter, kept.get("exp_avg"), kept.get("exp_avg_sq")):
                pairs.append((live, _values(parameter, len(pairs), step)))
            pairs.append((kept.get("step"), torch.tensor(float(step))))
        return pairs
