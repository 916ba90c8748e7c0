"""Building a `LightningModule` or `LightningDataModule` from a checkpoint."""

import importlib
import inspect
import os
import typing
from typing import Any, TypeVar

import msgspec

from tensorkeep.api.listing import StorageOptions
from tensorkeep.compat import lightning
from tensorkeep.errors import MismatchError
from tensorkeep.integrations.lightning import _paths
from tensorkeep.integrations.lightning._contents import RECORD
from tensorkeep.integrations.lightning._fit import PACKAGES
from tensorkeep.integrations.lightning._plugin import read
from tensorkeep.storage.place import Location

Module = TypeVar("Module")


def load_from_checkpoint(
    cls: type[Module],
    path: Location | None = None,
    map_location: Any = None,
    hparams_file: Location | None = None,
    strict: bool | None = None,
    weights_only: bool | None = None,
    *,
    checkpoint_path: Location | None = None,
    storage_options: StorageOptions = None,
    **kwargs: Any,
) -> Module:
    """Do what `cls.load_from_checkpoint(path, ...)` does, for the plug-in's checkpoints as well as `.ckpt` files.

    The plug-in pickles nothing, so hyperparameters come back as follows:

    - Plain values, tensors, paths, `argparse.Namespace` and classes given to `tk.register_type` come back unchanged.
    - So does an OmegaConf config, even as the whole of `hparams`. Its `${...}` references stay unresolved.
    - Any other mapping becomes an `AttributeDict`.
    - A dataclass, attrs class, enum or named tuple gets the type that annotates it in `__init__`. If it has no
      annotation, pass it as a keyword.
    - A module, class, function or other object was left out of the checkpoint. Pass it as a keyword.

    If you forget such a keyword, you get a `MismatchError`, and never the parameter's default.

    Args:
        cls: A `LightningModule` or `LightningDataModule` class.
        path: The checkpoint: a folder or URL that the plug-in wrote, or a file of Lightning's.
        map_location: Where the tensors go, as for `torch.load`. Without it, the plug-in's load to the CPU.
        hparams_file: A `.yaml`, `.yml` or `.csv` file that replaces the stored hyperparameters.
        strict: Whether the stored keys must be exactly the module's. `None` follows its `strict_loading`.
        weights_only: As in Lightning, for `.ckpt` files. The plug-in's checkpoints hold no pickle.
        checkpoint_path: Lightning's name for `path`.
        storage_options: The settings of the object store, if `path` is a URL.
        **kwargs: Passed to `cls`, in place of stored hyperparameters.

    Returns:
        A new instance of `cls`, with the stored state.

    Raises:
        TypeError: `cls` is no such class, or not exactly one of `path` and `checkpoint_path` is given.
        ValueError: `hparams_file` has another extension.
        NotFoundError: There is no checkpoint at `path`.
        MismatchError: A hyperparameter was left out or lost its type, and is not in `kwargs`.

    Examples:
        >>> model = load_from_checkpoint(MyModule, trainer.checkpoint_callback.best_model_path, lr=1e-4)
    """
    if (path and checkpoint_path) or not (path := path or checkpoint_path):
        raise TypeError("Name one checkpoint: load_from_checkpoint(MyModule, path).")
    lineage = [base.__module__ for base in inspect.getmro(cls)] if isinstance(cls, type) else []
    package = next((name for name in PACKAGES if any(f"{name}.core." in module for module in lineage)), None)
    if package is None:
        raise TypeError(f"The first argument is a LightningModule or LightningDataModule class, not {cls!r}.")
    kind: Any = cls
    if (found := _paths.local(os.fspath(path))) and found.is_file():
        return typing.cast(
            Module, kind.load_from_checkpoint(found, map_location, hparams_file, strict, weights_only, **kwargs)
        )
    saving = importlib.import_module(f"{package}.core.saving")
    checkpoint, changed = read(path, map_location, weights_only, storage_options)
    checkpoint = lightning.migrate(saving, checkpoint)
    section = kind.CHECKPOINT_HYPER_PARAMS_KEY
    if hparams_file is not None:
        checkpoint[section], changed = _read_file(saving, os.fspath(hparams_file)), []
    given = checkpoint.setdefault(section, {})
    lost = [
        str(name)
        for (where, name), how in changed
        if where == section and name not in kwargs and not (how == RECORD and _rebuild(kind, str(name), given))
    ]
    if lost:
        raise MismatchError(
            f"{os.fspath(path)} cannot give these hyperparameters their types back: {', '.join(lost)}. Pass them as "
            f"keywords. For a dataclass, enum or named tuple, an annotation in {kind.__name__}.__init__ does too."
        )
    given.update(kwargs)
    built = lightning.build(saving, cls, checkpoint, strict, kwargs)
    tensor = next((t for t in checkpoint.get("state_dict", {}).values() if hasattr(t, "device")), None)
    return typing.cast(Module, built.to(tensor.device) if tensor is not None and hasattr(built, "to") else built)


def _read_file(saving: Any, file: str) -> Any:
    if file.lower().endswith(".csv"):
        return saving.load_hparams_from_tags_csv(file)
    if file.lower().endswith((".yml", ".yaml")):
        return saving.load_hparams_from_yaml(file)
    raise ValueError(f"hparams_file is a .csv, .yml or .yaml file, not {file}")


def _rebuild(cls: Any, name: str, given: dict[str, Any]) -> bool:
    """Give a record the type that `__init__` says it has. The checkpoint itself names no code."""
    try:
        annotation = typing.get_type_hints(cls.__init__)[name]
        given[name] = msgspec.convert(given[name], annotation)
    except (KeyError, NameError, TypeError, msgspec.ValidationError):
        return False
    return annotation not in (Any, object)
