"""OmegaConf's configs as plain data and back. The library is used only where the program has imported it."""

import sys
from collections.abc import Hashable
from typing import Any

from tensorkeep.compat import configs
from tensorkeep.format import tree

NAME = "omegaconf"
FLAGS = ["struct", "readonly"]


def library() -> Any:
    return sys.modules.get(NAME)


def is_config(value: object) -> bool:
    return type(value).__module__.startswith(f"{NAME}.") and bool(library().OmegaConf.is_config(value))


def to_data(config: Any) -> Any:
    """Interpolations and missing values stay the text that they are."""
    return _escaped(library().OmegaConf.to_container(config, resolve=False), config)


def _escaped(data: Any, config: Any) -> Any:
    """`to_container` drops the backslash of a "???" that is meant as text. OmegaConf 2.3 has no such escape."""
    api = library().OmegaConf
    for key, item in data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ():
        if isinstance(item, dict | list):
            _escaped(item, config[key])
        elif isinstance(item, str) and item.lstrip("\\") == "???" and not api.is_missing(config, key):
            data[key] = f"\\{item}" if api.create([f"\\{item}"])[0] == item else item
    return data


def take_apart(config: Any) -> tuple[Any, dict[str, Any]]:
    """Its data, and what else it takes to make it again."""
    api, data = library().OmegaConf, to_data(config)
    about: dict[str, Any] = {"struct": api.is_struct(config), "readonly": api.is_readonly(config)}
    root, keys = configs.place_in_root(config)
    if keys and "${" in repr(data):
        # Its interpolations are looked up in the whole.
        about |= {"root": to_data(root), "keys": keys}
    return data, about


def make(data: Any, about: dict[str, Any]) -> Any:
    if not isinstance(data, dict | list | tuple):
        return library().DictConfig(data)
    api, keys = library().OmegaConf, about.get("keys", ())
    config = api.create(_with(about.get("root"), keys, data))
    for key in keys:
        config = config[key]
    api.set_struct(config, about["struct"])
    api.set_readonly(config, about["readonly"])
    return config


def _with(root: Any, keys: list[Hashable], data: Any) -> Any:
    if not keys:
        return data
    items = dict(root if isinstance(root, dict) else enumerate(root))
    return tree.like(root, (items | {keys[0]: _with(items.get(keys[0]), keys[1:], data)}).items())


def assign(config: Any, data: Any) -> Any:
    """Give a live config these values. It keeps its flags and its schema, and so do the configs within it."""
    old = to_data(config)
    if type(old) is not type(data) or type(data) not in (dict, list):
        return config if repr(old) == repr(data) else make(data, take_apart(config)[1])
    before, after = (node if isinstance(node, dict) else dict(enumerate(node)) for node in (old, data))
    with library().flag_override(config, FLAGS, False):
        for key in reversed(before):
            if key not in after:
                del config[key]
        for key, item in after.items():
            if key not in before and isinstance(data, list):
                config.append(item)
            elif type(item) in (dict, list) and type(before.get(key)) is type(item):
                assign(config[key], item)
            elif key not in before or repr(before[key]) != repr(item):
                config[key] = item
    return config
