"""Tensors by name: one safetensors file, or the folder that Transformers' `from_pretrained` reads."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from tensorkeep.errors import MismatchError, UnsupportedError
from tensorkeep.foreign.export.output import new_file
from tensorkeep.foreign.export.prefetch import Feed, OutputTensor
from tensorkeep.format import boxes, dtypes, header, paths, tree
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Tree
from tensorkeep.runtime import log
from tensorkeep.state.kinds import subclass
from tensorkeep.storage.local import LocalStore

Named = dict[str, OutputTensor]

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def shard_size(size: int | str) -> int:
    """`"5GB"` counts in thousands and `"5GiB"` in 1024s, as in Transformers."""
    match = _SIZE.fullmatch(str(size).strip())
    if match:
        unit = (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower())
        if found := int(Decimal(match[1]) * unit):
            return found
    raise ValueError(f'The largest shard\'s size is a number of bytes or text such as "5GB" or "500MiB", not {size!r}')


def _modules(node: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Tree]]:
    """The dicts that have tensors right in them, outside optimizers."""
    if isinstance(node, dict) and "param_groups" in node:
        return
    if keys and isinstance(node, dict) and any(isinstance(item, OutputTensor) for item in node.values()):
        yield keys, node
        return
    for key, item in tree.children(node) or ():
        yield from _modules(item, (*keys, key))


def _named(node: Any, above: Keys) -> Named:
    found: Named = {}
    left_out = []
    for keys, leaf in tree.leaves(node):
        name = keys[0] if above and len(keys) == 1 and type(keys[0]) is str else paths.join(keys)
        if subclass.is_stored(leaf):
            raise UnsupportedError(
                f"safetensors cannot hold {name}, which is a {leaf.about['type']}. Export to torch, or leave it out."
            )
        if not isinstance(leaf, OutputTensor):
            left_out.append(paths.join((*above, *keys)))
        elif name in found or name == header.RESERVED:
            raise UnsupportedError(f"A safetensors file cannot have another tensor called {name}. Leave it out.")
        elif dtypes.NAMES[leaf.dtype] not in dtypes.SAFETENSORS:
            raise UnsupportedError(f"safetensors cannot hold {name}, which is {leaf.dtype}. Export to torch.")
        else:
            found[name] = leaf
    if not found:
        raise MismatchError("No dense tensor is selected, and safetensors holds nothing else. Export to torch.")
    if left_out:
        log.warn(f"Left out, since safetensors holds only dense tensors: {log.some(left_out, 5)}.")
    return found


def all_tensors(values: Tree) -> Named:
    """By their paths; or, if they are all one module's, by the names that it has for them."""
    modules = list(_modules(values))
    places = [keys for keys, leaf in tree.leaves(values) if isinstance(leaf, OutputTensor)]
    if len(modules) == 1 and all(keys[: len(modules[0][0])] == modules[0][0] for keys in places):
        return _named(modules[0][1], modules[0][0])
    return _named(values, ())


def one_model(values: Tree, to: str) -> tuple[Keys, Named]:
    modules = dict(_modules(values))
    chosen = list(modules) if len(modules) < 2 else [keys for keys in modules if keys[-1] == "model"]
    if len(chosen) != 1:
        have = f"has {log.some([paths.join(keys) for keys in modules])}" if modules else "has none"
        raise MismatchError(f"{to} holds one model, and the selection {have}. Pick one with --only (only=).")
    return chosen[0], _named(modules[chosen[0]], chosen[0])


def ordered(named: Named) -> Named:
    """Wide elements first keeps every element aligned."""
    return dict(sorted(named.items(), key=lambda pair: -pair[1].dtype.itemsize))


def shards(named: Named, limit: int) -> dict[str, Named]:
    """By file name. A tensor over the limit has a shard to itself."""
    found: list[Named] = [{}]
    size = 0
    for name, item in named.items():
        if found[-1] and size + item.size > limit:
            found.append({})
            size = 0
        found[-1][name], size = item, size + item.size
    if len(found) == 1:
        return {"model.safetensors": ordered(named)}
    return {f"model-{at:05}-of-{len(found):05}.safetensors": ordered(shard) for at, shard in enumerate(found, 1)}


def write_file(path: Path, named: Named, feed: Feed) -> None:
    with new_file(path) as file:
        file.write(header.encode((name, item.dtype, boxes.whole(item.stored.shape)) for name, item in named.items()))
        for item in named.values():
            feed(item, file.write)


def index(files: dict[str, Named]) -> dict[str, bytes]:
    """The file that lists the shards, if there are several."""
    found = {
        "metadata": {"total_size": sum(item.size for named in files.values() for item in named.values())},
        "weight_map": {key: name for name, named in files.items() for key in named},
    }
    text = json.dumps(found, indent=2, sort_keys=True) + "\n"
    return {"model.safetensors.index.json": text.encode()} if len(files) > 1 else {}


def write_folder(weights: dict[str, Named], others: dict[str, bytes], folder: Path, feed: Feed) -> None:
    """Both are by a file's path within the folder."""
    inner = {(folder / name).parent for name in (*weights, *others)} - {folder}
    for path in inner:
        path.mkdir()
    for name, named in weights.items():
        write_file(folder / name, named, feed)
    for name, data in others.items():
        with new_file(folder / name) as file:
            file.write(data)
    for path in inner:
        LocalStore(path).sync()
