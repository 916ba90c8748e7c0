"""Stores that are other machines: a served root, and the nodes of a job that keep copies for each other."""

from tensorkeep.errors import require_extra

require_extra("peers", "A tk:// address, `serve` or a replica")
