"""The `codecs` option: which tensors go through a lossy codec."""

from collections.abc import Mapping

from tensorkeep.errors import MismatchError
from tensorkeep.format import codecs, dtypes, paths, tree, values
from tensorkeep.format.index import Catalog
from tensorkeep.format.paths import Pattern
from tensorkeep.runtime import log

_TENSOR = object()


def check(by_pattern: object) -> None:
    if not isinstance(by_pattern, Mapping):
        raise TypeError(f'codecs is a dict from pattern to codec, such as {{"model/*": "float16"}}, not {by_pattern!r}')
    for pattern, codec in by_pattern.items():
        Pattern(pattern)
        codecs.check(codec)


def assign(by_pattern: Mapping[str, str], catalog: Catalog, encoded: bytes) -> dict[str, str]:
    """The codec of each tensor that loses by one. The first pattern that covers a tensor counts."""
    patterns = [Pattern(text) for text in by_pattern]
    unused, chosen = dict.fromkeys(patterns), {}
    for tensor in catalog.tensors if patterns else ():
        found = [pattern for pattern in patterns if pattern.covers(tensor.name)]
        for pattern in found:
            unused.pop(pattern, None)
        if found and codecs.applies(codec := by_pattern[found[0].text], tensor.shape, dtypes.named(tensor.dtype)):
            chosen[tensor.name] = codec
    if unused:
        _check_unused(list(unused), encoded)
    return chosen


def _check_unused(patterns: list[Pattern], encoded: bytes) -> None:
    """A pattern may be meant for the state of an optimizer that has yet to take its first step."""
    leaves = tree.leaves(values.decode(encoded, lambda _: _TENSOR, "the state"))
    empty = [paths.join(keys) + "/" for keys, leaf in leaves if keys[-1:] == ("state",) and leaf == {}]

    def may_reach(pattern: Pattern, below: str) -> bool:
        start, star, _ = pattern.text.partition("*")
        return pattern.covers(below) or start.startswith(below) or bool(star and below.startswith(start))

    if unused := [repr(p.text) for p in patterns if not any(may_reach(p, below) for below in empty)]:
        raise MismatchError(
            f"In codecs, {log.some(unused)} matches no tensor. A path looks like model/fc.weight, and tied "
            "tensors go by the first of their paths."
        )
