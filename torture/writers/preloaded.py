"""What the fork server imports, so that a node starts in milliseconds."""

import gc
import importlib
import pkgutil

import obstore  # noqa: F401

from torture.writers import actors

actors.tk.Checkpointer, actors.tk.save, actors.tk.checkpoints  # noqa: B018
for package in map(importlib.import_module, ("tensorkeep.storage", "tensorkeep.cli")):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
# A fork's first full collection would copy all of torch's objects.
gc.freeze()
