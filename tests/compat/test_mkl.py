"""The race itself strikes about one new process in fifty, so this checks what prevents it."""

import re
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

import tensorkeep as tk
from tensorkeep.compat import mkl

HEADER = Path(torch.__file__).parent / "include/ATen/cpu/vml.h"


@pytest.mark.skipif(not HEADER.exists(), reason="this build of torch has no headers")
def test_a_checkpointer_makes_the_first_call_of_each_function_that_torch_hands_to_mkl(tmp_path):
    wanted = re.findall(r"^IMPLEMENT_VML_MKL\((\w+),", HEADER.read_text(), re.MULTILINE)
    called = set()

    class Recording(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if args and isinstance(args[0], torch.Tensor) and args[0].numel() == 1:
                called.add((function.__name__, args[0].dtype))
            return function(*args, **(kwargs or {}))

    mkl.choose_kernels.cache_clear()
    with Recording(), tk.Checkpointer(tmp_path, {"step": 0}) as ckpt:
        ckpt.restore()
    assert "sqrt" in wanted
    assert {(name, dtype) for name in wanted for dtype in (torch.float32, torch.float64)} <= called
