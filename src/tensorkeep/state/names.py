"""What can be known of the keys in an object's `state_dict()`: whether they name fixed things, or come and go."""

import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tensorkeep.format.paths import Keys

_RANK = re.compile(r"(rank|(?<![a-z])[dtpce]p)[_.=-]?\d+$", re.IGNORECASE)

# By an object's id, and by place within it: a hash of the keys that a dict had at the first save or restore.
_first: dict[int, dict[Keys, int]] = {}


def has_names(node: Any) -> bool:
    """A dict with text keys is a record, whose keys must be stored. Any other is data, and is replaced."""
    is_record = isinstance(node, dict) and not isinstance(node, Counter | defaultdict)
    return is_record and bool(node) and all(type(key) is str for key in node)


def is_of_a_rank(key: Any) -> bool:
    """Whether it is a key such as `dp_rank_3`, whose value goes to whichever rank has that place in the mesh."""
    return type(key) is str and bool(_RANK.search(key))


def without_numbers(key: Any) -> str:
    return re.sub(r"\d+", "#", str(key))


def remember(owner: object, state: Any) -> None:
    if id(owner) not in _first:
        # Not every object can be referred to weakly.
        with suppress(TypeError):
            weakref.finalize(owner, _first.pop, id(owner), None)
            _first[id(owner)] = dict(_hashes(state, ()))


def have_changed(owner: object, node: dict[Any, Any], keys: Keys) -> bool:
    """Whether the dict at `keys` of the owner's state has been seen with other keys."""
    return id(owner) in _first and _first[id(owner)].get(keys) != hash(frozenset(node))


def _hashes(node: Any, keys: Keys) -> Iterator[tuple[Keys, int]]:
    # The depth is bounded, since a state that contains itself is refused only later.
    if len(keys) < 8 and has_names(node):
        yield keys, hash(frozenset(node))
        for key, item in node.items():
            if isinstance(item, dict | list | tuple):
                yield from _hashes(item, (*keys, key))
    elif len(keys) < 8 and type(node) in (list, tuple) and len(node) < 256:
        for at, item in enumerate(node):
            yield from _hashes(item, (*keys, at))
