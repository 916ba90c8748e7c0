"""Private names of Lightning. `saving` is the module `core.saving` of `lightning.pytorch` or `pytorch_lightning`."""

from typing import Any


def migrate(saving: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """An older Lightning's checkpoint, in the terms of the installed one."""
    migrated: dict[str, Any] = saving._pl_migrate_checkpoint(checkpoint)
    return migrated


def build(saving: Any, cls: type, checkpoint: dict[str, Any], strict: bool | None, arguments: dict[str, Any]) -> Any:
    """An instance of a module or data module class, with the checkpoint's hyperparameters and state."""
    return saving._load_state(cls, checkpoint, strict=strict, **arguments)
