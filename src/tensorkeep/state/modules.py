"""A live module under the names that it would have without wrappers."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn

from tensorkeep.compat import modules, sharding
from tensorkeep.compat.sharding import Window, local
from tensorkeep.state import wrappers
from tensorkeep.state.sharded import GlobalTensor, of_window


class Original(NamedTuple):
    """A parameter as it was declared, whose values are now in a flat tensor."""

    # The modules and attribute names that it had: more than one if it was tied.
    places: list[tuple[nn.Module, str]]
    value: GlobalTensor
    # What an optimizer is given in its stead, and where in that it lies.
    parameter: torch.Tensor
    window: Window


class Declared(NamedTuple):
    """A parameter under its first name. `window` says where it lies in `parameter`, if that is flat."""

    name: str
    parameter: torch.Tensor
    owner: nn.Module
    window: Window | None = None


class ModuleView:
    """Holds a module's `state_dict()` for one save or restore, on the calling thread."""

    def __init__(self, module: nn.Module, held: Sequence[Original] = ()) -> None:
        """`held` are the parameters whose values something outside the module keeps."""
        self.module = wrappers.unwrap(module)
        walked = list(wrappers.walk(module))
        self.parts = [(prefix, part) for prefix, part in walked if not wrappers.inner_name(part)]
        self._wrapped = len(walked) > len(self.parts)
        flattened = [part for _, part in walked if self._wrapped and wrappers.is_a(part, modules.FSDP1)]
        self._originals = [*held] + [
            Original(p.places, of_window(p.in_shard, p.shard), p.parameter, p.in_parameter)
            for p in sharding.flattened(flattened)
        ]
        self.is_flattened = bool(flattened or held)
        self._raw_keys: dict[str, str] = {}
        self._raw_metadata: dict[str, Any] = {}

    @cached_property
    def values(self) -> OrderedDict[str, Any]:
        """The module's `state_dict()`, with the live parameters themselves in it."""
        if self.is_flattened:
            return self._flattened_values()
        with torch.no_grad():
            raw = self._state_dict()
        self._raw_metadata = modules.versions(raw, {})
        if not self._wrapped:
            return raw
        self._raw_keys = {self._plain(key): key for key in raw}
        plain = OrderedDict((key, raw[raw_key]) for key, raw_key in self._raw_keys.items())
        modules.set_versions(plain, OrderedDict((self._plain(k), v) for k, v in self._raw_metadata.items()))
        return plain

    def _plain(self, key: str) -> str:
        return wrappers.plain_key(self.module, key) if self._wrapped else key

    def _state_dict(self) -> OrderedDict[str, Any]:
        if getattr(self.module.state_dict, "__func__", None) is nn.Module.state_dict:
            return self.module.state_dict(destination=_with_metadata(), keep_vars=True)
        # An override need not take `keep_vars`.
        raw = self.module.state_dict()
        parameters = dict(self.module.named_parameters(remove_duplicate=False))
        values = _with_metadata(modules.versions(raw))
        for key, value in raw.items():
            same = key in parameters and isinstance(value, torch.Tensor) and _alias(parameters[key], value)
            values[key] = parameters[key] if same else value
        return values

    def _flattened_values(self) -> OrderedDict[str, Any]:
        flat: dict[int, dict[str, Any]] = defaultdict(dict)
        for original in self._originals:
            for owner, name in original.places:
                flat[id(owner)][name] = original.value
        values = _with_metadata()
        for prefix, part in self.parts:
            own = {n: p for n, p in modules.parameters(part).items() if n != sharding.FLAT_PARAMETER} | flat[id(part)]
            own |= modules.persistent_buffers(part)
            values.update((prefix + name, value) for name, value in own.items() if value is not None)
            if modules.overrides(part, "get_extra_state"):
                values[prefix + modules.EXTRA_STATE] = part.get_extra_state()
            modules.versions(values)[prefix[:-1]] = {"version": modules.version(part)}
        return values

    def declared(self) -> Iterator[Declared]:
        """Each parameter once."""
        # After a forward pass FSDP2 has gathered stand-ins in the parameters' places, until its state is asked for.
        _ = self.values
        seen: set[int] = set()
        if self._originals:
            prefixes = {id(part): prefix for prefix, part in reversed(self.parts)}
            for original in self._originals:
                owner, name = original.places[0]
                seen.update((id(original.parameter), id(modules.parameters(owner).get(name))))
                yield Declared(prefixes[id(owner)] + name, original.parameter, owner, original.window)
        for prefix, part in self.parts:
            for name, parameter in modules.parameters(part).items():
                if parameter is not None and id(parameter) not in seen:
                    seen.add(id(parameter))
                    yield Declared(prefix + name, parameter, part)

    def load(self, values: dict[str, Any], metadata: dict[str, Any]) -> Any:
        """Hand `values` to the module's own loading code. Returns its missing and unexpected keys."""
        if self.is_flattened:
            for prefix, part in self.parts:
                if prefix + modules.EXTRA_STATE in values:
                    part.set_extra_state(values[prefix + modules.EXTRA_STATE])
            return [], []
        versions = dict(self._raw_metadata)
        for key in versions:
            versions[key] = metadata.get(self._plain(key), versions[key])
        raw = _with_metadata(versions)
        raw.update((self._raw_key(key), value) for key, value in values.items())
        is_overridden = getattr(self.module.load_state_dict, "__func__", None) is not nn.Module.load_state_dict
        # An override need not take `strict` either, and has no use for it when nothing is left out.
        if is_overridden and values.keys() == self.values.keys():
            self.module.load_state_dict(raw)
            return [], []
        missing, unexpected = self.module.load_state_dict(raw, strict=False) or ([], [])
        return [self._plain(key) for key in missing], [self._plain(key) for key in unexpected]

    def _raw_key(self, key: str) -> str:
        if not self._wrapped or key in self._raw_keys:
            return self._raw_keys.get(key, key)
        parent, _, name = key.rpartition(".")
        places = [raw for raw in self._raw_metadata if self._plain(raw) == parent]
        return f"{places[-1]}.{name}".removeprefix(".") if places else key


def _with_metadata(metadata: Any = None) -> OrderedDict[str, Any]:
    values: OrderedDict[str, Any] = OrderedDict()
    modules.set_versions(values, OrderedDict() if metadata is None else metadata)
    return values


def _alias(first: torch.Tensor, second: torch.Tensor) -> bool:
    if nn.parameter.is_lazy(first):
        return first is second
    one, other = local(first), local(second)
    dense = one.layout == other.layout == torch.strided
    return dense and (one.data_ptr(), one.shape, one.dtype) == (other.data_ptr(), other.shape, other.dtype)


def with_state_dict(module: nn.Module, values: Any) -> nn.Module:
    """A module with `values` for a `state_dict()`. It has the parameters of `module`, which name optimizer state."""
    stand_in = nn.Module()
    modules.share_members(wrappers.unwrap(module), stand_in)
    vars(stand_in)["state_dict"] = lambda: values
    return stand_in
