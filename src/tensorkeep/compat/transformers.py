"""Private names of Transformers and PEFT. `CheckpointMixin` also overrides private methods of their `Trainer`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

# The names under which models call `safetensors.torch.save_file`.
FILE_WRITERS = [
    ("safetensors.torch", "save_file"),
    ("transformers.modeling_utils", "safe_save_file"),
    ("peft.peft_model", "safe_save_file"),
]
# What `save_pretrained` turns a `state_dict()` into the Hub's layout with.
CONVERTER = ("transformers.modeling_utils", "revert_weight_conversion")


@contextmanager
def intercepting(write: Callable[..., None], convert: Callable[..., Any]) -> Iterator[None]:
    """Within the block, `save_pretrained` calls these. Each gets the function that it replaces, and its arguments."""
    with ExitStack() as stack:
        for (owner, name), through in [*((writer, write) for writer in FILE_WRITERS), (CONVERTER, convert)]:
            if real := getattr(module := sys.modules.get(owner), name, None):
                stack.callback(setattr, module, name, real)
                setattr(module, name, partial(through, real))
        yield


def saves_only_adapters(model: Any) -> bool:
    """Whether the stock `Trainer` leaves a base out. It saves all of a model that merely has a PEFT model within."""
    if isinstance(model, sys.modules["transformers"].PreTrainedModel):
        return bool(getattr(model, "_hf_peft_config_loaded", False))
    has_adapters = any("peft_config" in vars(part) or "_peft_config" in vars(part) for part in model.modules())
    return has_adapters and hasattr(model, "save_pretrained")


def uploads_nothing(callback: Any) -> bool:
    """Whether this is one of the usual loggers, with settings under which its `on_save` does nothing."""
    if type(callback).__module__ != "transformers.integrations.integration_utils":
        return False
    match type(callback).__name__:
        case "WandbCallback":
            return bool(callback._log_model != "checkpoint")
        case "MLflowCallback":
            return not callback._log_artifacts
    return type(callback).__name__ == "TrackioCallback"


def cached_eval_loaders(trainer: Any) -> dict[str, Any]:
    """Those with persistent workers, by the name of their data set."""
    return dict(getattr(trainer, "_eval_dataloaders", {}))


def running_loss(trainer: Any, *, waits: bool = True) -> dict[str, Any]:
    """The sum of the losses that have not been logged yet, and the step that was logged last.

    The sum is a number if this `waits` for the device, and else a tensor.
    """
    return {"sum": trainer._tr_loss.item() if waits else trainer._tr_loss, "since": trainer._globalstep_last_logged}


def set_running_loss(trainer: Any, loss: dict[str, Any]) -> None:
    trainer._tr_loss.fill_(float(loss["sum"]))
    trainer._globalstep_last_logged = loss["since"]
    # `train_loss` is the mean over the steps of this call alone.
    trainer._total_loss_scalar = -trainer.accelerator.gather(trainer._tr_loss).mean().item()
