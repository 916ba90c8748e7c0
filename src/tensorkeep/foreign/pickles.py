"""Pickles, parsed and never run: a name stays a name, and a call is only written down."""

import pickletools
import re
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_STORAGE_ID = re.compile(r"\('storage', <class '([\w.]+)'>, '(\w+)', '([\w:]+)', (\d{1,19})(, None)?\)")


@dataclass(frozen=True)
class Name:
    """A class, function or constant, by its dotted name."""

    text: str


@dataclass(eq=False, slots=True)
class Call:
    """What unpickling would call, and then do to the result. Dicts, lists and sets are calls too."""

    target: Any
    args: Any = ()
    items: list[Any] = field(default_factory=list)
    # Keys and values in turn.
    pairs: list[Any] = field(default_factory=list)
    state: Any = None


class Parsed(NamedTuple):
    root: Any
    # The ids of what is stored outside the pickle.
    outside: list[Any]
    opcodes: int


OUTSIDE = Name("<outside>")
_DICT, _LIST, _SET, _FROZENSET = (Name(f"builtins.{kind}") for kind in ("dict", "list", "set", "frozenset"))


def _name(module: str, name: str) -> Name:
    if type(module) is not str or type(name) is not str:
        raise ValueError("a name in its pickle is not text")
    # Protocol 2, which torch writes, has Python 2's names. NumPy 2 has moved its core.
    module = {"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module, module).replace("numpy._core", "numpy.core")
    return Name(f"{module}.{name}")


def _storage_id(text: str) -> tuple[Any, ...]:
    """Protocol 0 has only text for an id, and so torch's tuple is written as it prints."""
    if not (match := _STORAGE_ID.fullmatch(text)):
        raise ValueError("its pickle refers to something outside it that is no storage")
    return "storage", Name(match[1]), match[2], match[3], int(match[4])


def parse(stream: IO[bytes]) -> Parsed:
    """The next pickle in `stream`."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    outside = []

    def take(count: int | None = None) -> list[Any]:
        """The last `count` values, or those since the last mark."""
        start = marks.pop() if count is None else len(stack) - count
        if start < 0:
            raise ValueError("its pickle uses a value that it has not made")
        taken = stack[start:]
        del stack[start:]
        return taken

    arg: Any
    for count, (opcode, arg, _) in enumerate(pickletools.genops(stream)):
        match opcode.name:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                memo[arg] = stack[-1]
            case name if name in _LITERALS:
                stack.append(arg)
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(memo[arg])
            case "MEMOIZE":
                memo[len(memo)] = stack[-1]
            case "MARK":
                marks.append(len(stack))
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" as name:
                stack.append(tuple(take(None if name == "TUPLE" else int(name[-1]))))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX" as name:
                stack.append(Call(*take(3 if name == "NEWOBJ_EX" else 2)[:2]))
            case "EMPTY_DICT" | "DICT" as name:
                stack.append(Call(_DICT, pairs=take() if name == "DICT" else []))
            case "EMPTY_LIST" | "LIST" as name:
                stack.append(Call(_LIST, items=take() if name == "LIST" else []))
            case "EMPTY_SET":
                stack.append(Call(_SET))
            case "FROZENSET":
                stack.append(Call(_FROZENSET, items=take()))
            case "SETITEM" | "SETITEMS" as name:
                taken = take(2 if name == "SETITEM" else None)
                stack[-1].pairs += taken
            case "APPEND" | "APPENDS" | "ADDITEMS" as name:
                taken = take(1 if name == "APPEND" else None)
                stack[-1].items += taken
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "GLOBAL":
                stack.append(_name(*arg.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(_name(*take(2)))
            case "INST":
                stack.append(Call(_name(*arg.split(" ", 1)), tuple(take())))
            case "OBJ":
                target, *args = take()
                stack.append(Call(target, tuple(args)))
            case "BINPERSID" | "PERSID" as name:
                outside.append(stack.pop() if name == "BINPERSID" else _storage_id(arg))
                stack.append(Call(OUTSIDE, outside[-1]))
            case "POP" | "POP_MARK" as name:
                take(1 if name == "POP" else None)
            case "DUP":
                stack.append(stack[-1])
            case "STOP":
                return Parsed(stack.pop(), outside, count)
            case "PROTO" | "FRAME":
                pass
            case name:
                raise ValueError(f"its pickle has the opcode {name}, which no checkpoint needs")
    raise ValueError("its pickle does not end")
