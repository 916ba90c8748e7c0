"""Private names of Hugging Face Accelerate."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Registered(NamedTuple):
    """What was prepared by, or registered with, an `Accelerator`. All but the hooks are its own lists."""

    models: list[Any]
    optimizers: list[Any]
    schedulers: list[Any]
    loaders: list[Any]
    objects: list[Any]
    save_hooks: list[Callable[..., None]]
    load_hooks: list[Callable[..., None]]


def registered(accelerator: Any) -> Registered:
    return Registered(
        accelerator._models,
        accelerator._optimizers,
        accelerator._schedulers,
        accelerator._dataloaders,
        accelerator._custom_objects,
        list(accelerator._save_model_state_pre_hook.values()),
        list(accelerator._load_model_state_pre_hook.values()),
    )


def drops_last(loader: Any) -> bool:
    """Whether a prepared loader drops a last step that would not give every rank a batch."""
    return bool(loader._drop_last)


def extend_loader(loader: Any, mixin: type, reads_torchdata_state: Callable[[Any], bool]) -> None:
    """Put `mixin` in front of the class of this one prepared loader. The class keeps its name.

    Accelerate reads torchdata's state before each batch. That now happens only if `reads_torchdata_state(loader)`.
    """
    kind = type(loader)

    def update(self: Any) -> None:
        if reads_torchdata_state(self):
            kind._update_state_dict(self)

    # Accelerate hides `__class__` behind a read-only property.
    vars(object)["__class__"].__set__(loader, type(kind.__name__, (mixin, kind), {"_update_state_dict": update}))
