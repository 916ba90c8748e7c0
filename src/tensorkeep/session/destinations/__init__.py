"""Where saves go and restores come from: a folder, a root, a mirrored root, a replicated root."""

from tensorkeep.session.destinations.base import Destination
from tensorkeep.session.destinations.mirrored import MirroredRoot
from tensorkeep.session.destinations.plain import Folder, Root, RootForOneSave
from tensorkeep.session.destinations.replicated import ReplicatedRoot

__all__ = ["Destination", "Folder", "MirroredRoot", "ReplicatedRoot", "Root", "RootForOneSave"]
