"""OmegaConf's configs. A restore changes the live one, which keeps its schema, its flags and its place in another."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from tensorkeep.format import omega, paths, tree, typed
from tensorkeep.format.paths import Keys
from tensorkeep.format.typed import Typed
from tensorkeep.state.kinds.kind import Finish
from tensorkeep.state.kinds.plain import PlainKind, fresh, unboxed

if TYPE_CHECKING:
    from tensorkeep.state.matching import Matching


class OmegaConfKind(PlainKind):
    def matches(self, value: Any) -> bool:
        return omega.is_config(value)

    def fill(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        if not _is_data(stored):
            return fresh(stored, keys, matching)
        return _assigned(live, matching.restore(omega.to_data(live), *unboxed(stored, keys)), keys, matching)

    def rebuild(self, template: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        if not _is_data(stored):
            return fresh(stored, keys, matching)
        data = matching.rebuild(omega.to_data(template), *unboxed(stored, keys))
        return _assigned(copy.deepcopy(template), data, keys, matching)


def _is_data(stored: Any) -> bool:
    is_other = type(stored) is Typed and typed.is_registered(stored)
    return isinstance(stored, dict | list) and not is_other and not any(tree.handles(x) for _, x in tree.leaves(stored))


def _assigned(config: Any, finish: Finish, keys: Keys, matching: Matching) -> Finish:
    """The data has no tensors, so it can be tried on a copy before anything is touched."""
    try:
        data = finish()
        omega.assign(copy.deepcopy(config), data)
    except (omega.library().errors.OmegaConfBaseException, ValueError) as error:
        matching.report.problems.setdefault(paths.join(keys), str(error).partition("\n")[0])
    return lambda: omega.assign(config, data)
