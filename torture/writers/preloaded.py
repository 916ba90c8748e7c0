"""What the fork server imports, so that a node starts in milliseconds."""

import obstore  # noqa: F401

from torture.writers import actors

actors.tk.Checkpointer, actors.tk.save, actors.tk.checkpoints  # noqa: B018
