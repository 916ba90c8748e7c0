"""What CPython's bytecode tells of the line that has taken an item from an iterator."""

import dis
import sys
import threading
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

Instruction = tuple[CodeType, int]


def calling_instruction() -> Instruction | None:
    """The instruction that has called the function that asks."""
    frame = sys._getframe(1).f_back
    return (frame.f_code, frame.f_lasti) if frame else None


@lru_cache(maxsize=64)
def is_unguarded_next(code: CodeType, offset: int) -> bool:
    """Whether this is `next(iterator)`, with no default, in a function that is not ready for `StopIteration`."""
    bytecode: Any = dis.Bytecode(code)
    earlier = [instruction for instruction in bytecode if instruction.offset <= offset]
    call = earlier[-1]
    if call.opname not in ("CALL", "PRECALL") or call.arg != 1 or "StopIteration" in code.co_names:
        return False
    # The entries with `lasti` clean up after a `with`. The others are those of a `try`.
    if any(entry.start <= offset < entry.end and not entry.lasti for entry in bytecode.exception_entries):
        return False
    return any(other.argval == "next" and _start(other) == _start(call) for other in earlier)


def _start(instruction: Any) -> tuple[int | None, int | None]:
    return instruction.positions.lineno, instruction.positions.col_offset


def of_main_thread() -> FrameType | None:
    """The innermost, as another thread sees it."""
    return sys._current_frames().get(threading.main_thread().ident or 0)


def main_thread_handles_exception() -> bool:
    # Until Python 3.12 this is a tuple, as from `sys.exc_info`.
    found: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
    return (found[1] if isinstance(found, tuple) else found) is not None
