"""TEMPORARY: the Accelerate integration's way to a session."""

from functools import partial
from typing import Any

from tensorkeep.engine.write.save import SaveOptions
from tensorkeep.ranks.group import Ranks
from tensorkeep.run.label import label
from tensorkeep.session.destinations import Folder, RootForOneSave
from tensorkeep.session.schemes import place_at
from tensorkeep.session.session import Session


class Saves:
    def __init__(self, *, rng: bool = False, group: Any = None) -> None:
        self._session = Session(SaveOptions(rng=rng), partial(Ranks, group))
        self.wait, self.close = self._session.wait, self._session.close

    def to_folder(self, state: Any, path: Any, *, blocking: bool = True, **options: Any) -> Any:
        return self._session.save(
            state, Folder(place_at(path), **options), partial(label, None, None, None), blocking=blocking
        )

    def to_root(self, state: Any, root: Any, *, step: int, blocking: bool, then: Any) -> Any:
        return self._session.save(
            state, RootForOneSave(place_at(root), then=then), partial(label, step, None, None), blocking=blocking
        )

    def restore(self, state: Any, path: Any, **options: Any) -> Any:
        return self._session.restore(state, lambda: Folder(place_at(path)), **options)
