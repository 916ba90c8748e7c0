"""Values that are stored as a few dense tensors and a description: arrays, sparse tensors, generators."""

import random
import struct
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, NotRequired, TypedDict

import msgspec
import numpy as np
import torch
from torch import nn

from tensorkeep.compat import accelerators, composites
from tensorkeep.errors import CorruptError
from tensorkeep.format import dtypes, generators, subclass
from tensorkeep.format.boxes import Shape, is_shape

_SPARSE_PARTS = {
    "sparse_csr": ("crow_indices", "col_indices", "values"),
    "sparse_bsr": ("crow_indices", "col_indices", "values"),
    "sparse_csc": ("ccol_indices", "row_indices", "values"),
    "sparse_bsc": ("ccol_indices", "row_indices", "values"),
}
_BIT_GENERATORS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64)
}


@dataclass(frozen=True, eq=False)
class Composite:
    kind: str
    # Plain values only.
    about: dict[str, Any]
    # Tensors, or whatever stands for them.
    parts: dict[str, Any]


def take_apart(value: object) -> Composite | None:
    """`value` as a composite, if it is of a kind that needs one."""
    if isinstance(value, torch.Tensor):
        return _take_tensor_apart(value)
    if type(value) in (np.ndarray, np.memmap):
        assert isinstance(value, np.ndarray)
        if value.dtype.hasobject or not value.itemsize:
            return None
        data = np.require(value, requirements=["C", "W"]).reshape(-1).view(np.uint8)
        about = {"dtype": np.lib.format.dtype_to_descr(value.dtype), "shape": value.shape}
        return Composite("array", about, {"bytes": torch.from_numpy(data)})
    return _take_generator_apart(value) if isinstance(value, generators.Generator) else None


def _take_generator_apart(value: generators.Generator) -> Composite | None:
    if isinstance(value, random.Random) and type(value) is not random.Random:
        return None
    state = generators.state_of(value, packed=False)
    if isinstance(value, torch.Generator):
        return Composite("torch.Generator", {"device": value.device, "state": state}, {})
    if isinstance(value, random.Random):
        return Composite("random.Random", {"state": state}, {})
    kind = "numpy.Generator" if isinstance(value, np.random.Generator) else "numpy.RandomState"
    return Composite(kind, {"state": state}, {}) if state.get("bit_generator") in _BIT_GENERATORS else None


def _take_tensor_apart(tensor: torch.Tensor) -> Composite | None:
    if nn.parameter.is_lazy(tensor):
        return Composite("uninitialized", {"dtype": tensor.dtype, "is_parameter": isinstance(tensor, nn.Parameter)}, {})
    layout = str(tensor.layout).removeprefix("torch.")
    about: dict[str, Any] = {"shape": tuple(tensor.shape)}
    if layout == "sparse_coo":
        about["coalesced"] = tensor.is_coalesced()
        return Composite(layout, about, composites.coo_parts(tensor))
    if layout in _SPARSE_PARTS:
        return Composite(layout, about, {p: getattr(tensor.detach(), p)() for p in _SPARSE_PARTS[layout]})
    if not tensor.is_quantized or tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        return None
    parts = {"values": tensor.int_repr()}
    if tensor.qscheme() == torch.per_tensor_affine:
        about |= {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    else:
        about["axis"] = tensor.q_per_channel_axis()
        parts |= {"scales": tensor.q_per_channel_scales(), "zero_points": tensor.q_per_channel_zero_points()}
    return Composite("quantized", about, parts)


class _Shaped(TypedDict):
    shape: Shape


class _Coordinates(_Shaped):
    coalesced: bool


class _Quantized(_Shaped, total=False):
    scale: float
    zero_point: int
    axis: int


class _Inner(TypedDict):
    type: str
    module: str
    shape: Shape | None
    dtype: torch.dtype
    context: Any
    inner: "dict[str, _Inner]"


class _Subclass(_Shaped):
    type: str
    module: str
    dtype: torch.dtype
    context: Any
    inner: dict[str, _Inner]
    mesh: str | None
    bound: list[str]


class _Uninitialized(TypedDict):
    dtype: torch.dtype
    is_parameter: bool


class _TorchState(TypedDict):
    device: torch.device
    state: bytes


class _PythonState(TypedDict):
    state: tuple[int, tuple[int, ...], float | None]


class _Words(TypedDict, total=False):
    # NumPy reads memory at `pos` and at `buffer_pos`, and checks neither.
    pos: Annotated[int, msgspec.Meta(ge=0, le=624)]
    key: list[int]
    counter: list[int]
    state: int | list[int]


class _Bits(TypedDict):
    bit_generator: str
    state: _Words
    buffer: NotRequired[list[int]]
    buffer_pos: NotRequired[Annotated[int, msgspec.Meta(ge=0, le=4)]]


class _NumPyState(TypedDict):
    state: _Bits


# By kind: what describes it, and the parts that it always has.
_FORMS: dict[str, tuple[type, tuple[str, ...]]] = {
    "array": (_Shaped, ("bytes",)),
    "sparse_coo": (_Coordinates, ("indices", "values")),
    **{kind: (_Shaped, parts) for kind, parts in _SPARSE_PARTS.items()},
    "quantized": (_Quantized, ("values",)),
    "subclass": (_Subclass, ()),
    "uninitialized": (_Uninitialized, ()),
    "torch.Generator": (_TorchState, ()),
    "random.Random": (_PythonState, ()),
    "numpy.Generator": (_NumPyState, ()),
    "numpy.RandomState": (_NumPyState, ()),
}


def checked(composite: Composite) -> Composite:
    """A composite that was read, once it is seen to have the form of its kind.

    Torch and NumPy take a number for a length, and a range for a list, and allocate accordingly.
    """
    form, parts = _FORMS[composite.kind]
    msgspec.convert(composite.about, form, builtin_types=(bytes,))
    if not composite.parts.keys() >= set(parts) or (composite.kind == "subclass" and not composite.parts):
        raise ValueError(f"a {composite.kind} lacks a part")
    if not all(type(name) is str for name in composite.parts):
        raise ValueError(f"a {composite.kind} has a part without a name")
    if composite.kind == "subclass" and not is_shape(composite.about["shape"]):
        raise ValueError("a subclass has the shape of no tensor")
    if composite.kind == "array":
        dtypes.from_numpy(composite.about["dtype"])
    return composite


def as_data(composite: Composite) -> dict[str, Any]:
    """A subclass as a plain dict, for where it cannot be made."""
    described = {key: composite.about[key] for key in ("type", "shape", "dtype", "context", "inner")}
    return described | {"tensors": composite.parts}


def assemble(composite: Composite) -> Any:
    """The value that `composite` describes. Its parts are tensors by now."""
    if composite.kind == "subclass":
        with suppress(ValueError):
            if not composite.about["bound"]:
                return subclass.unflatten(composite.about, composite.parts, tuple(composite.about["shape"]))
        return as_data(composite)
    try:
        return _assemble(composite.kind, composite.about, composite.parts)
    except (ValueError, TypeError, LookupError, RuntimeError, OverflowError, struct.error) as error:
        raise CorruptError(f"a stored {composite.kind} is not valid: {error}") from None


def _assemble(kind: str, about: dict[str, Any], parts: dict[str, torch.Tensor]) -> Any:
    if kind == "array":
        return parts["bytes"].cpu().numpy().view(dtypes.from_numpy(about["dtype"])).reshape(about["shape"])
    if kind == "uninitialized":
        lazy: Any = nn.UninitializedParameter if about["is_parameter"] else nn.UninitializedBuffer
        return lazy(about["is_parameter"] and about["dtype"].is_floating_point, dtype=about["dtype"])
    if kind == "sparse_coo":
        return torch.sparse_coo_tensor(
            parts["indices"],
            parts["values"],
            about["shape"],
            is_coalesced=about["coalesced"],
            check_invariants=True,
        )
    if kind in _SPARSE_PARTS:
        compressed, plain, values = (parts[name] for name in _SPARSE_PARTS[kind])
        with warnings.catch_warnings(action="ignore"):
            return torch.sparse_compressed_tensor(
                compressed, plain, values, about["shape"], layout=getattr(torch, kind), check_invariants=True
            )
    if kind == "quantized":
        if "axis" in about:
            return composites.per_channel_quantized(
                parts["values"], parts["scales"], parts["zero_points"], about["axis"]
            )
        return composites.per_tensor_quantized(parts["values"], about["scale"], about["zero_point"])
    return _generator(kind, about)


def _generator(kind: str, about: dict[str, Any]) -> Any:
    state = about["state"]
    made: generators.Generator
    if kind == "torch.Generator":
        # Without its device there can be no generator, but the rest of the checkpoint should load.
        device, accelerator = about["device"], accelerators.available()
        if device.type != "cpu" and not (accelerator and accelerator.type == device.type):
            return generators.byte_tensor(state)
        made = torch.Generator(about["device"])
    elif kind == "random.Random":
        made = random.Random(0)
    else:
        bits = _BIT_GENERATORS[state["bit_generator"]](0)
        made = np.random.RandomState(bits) if kind == "numpy.RandomState" else np.random.Generator(bits)
    generators.set_state(made, state)
    return made
