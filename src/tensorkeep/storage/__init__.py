"""Stores: folders on a disk or in a bucket, behind the small protocols of `store`."""

import importlib
from typing import Any

from tensorkeep.storage.place import Location, is_same

__all__ = ["Location", "Place", "is_same"]


class Place:
    def __new__(cls, *arguments: Any) -> Any:
        return importlib.import_module("tensorkeep.session.schemes").place_at(*arguments)
