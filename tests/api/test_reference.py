"""`help()` is enough to use the library, and warnings lead to the line that caused them."""

import importlib
import inspect
import re

import pytest

import tensorkeep as tk
from tests.roots import weights


def public(module):
    for name in module.__all__:
        thing = getattr(module, name)
        if inspect.isclass(thing):
            yield from (
                method
                for key, method in vars(thing).items()
                if key[0] != "_" and key != "select" and inspect.isfunction(method)
            )
        if not (inspect.isclass(thing) and issubclass(thing, BaseException)):
            yield thing


@pytest.mark.parametrize("name", ["tensorkeep", "tensorkeep.experts", "tensorkeep.integrations.deepspeed"])
def test_every_public_docstring_has_each_argument_and_an_example(name):
    for thing in public(importlib.import_module(name)):
        arguments = set() if thing is tk.Checkpoint else set(inspect.signature(thing).parameters) - {"self"}
        assert arguments <= set(re.findall(r"^ +\**(\w+): ", thing.__doc__, re.MULTILINE)), thing
        assert re.search(r"Examples?:", thing.__doc__) or thing is tk.Checkpoint.keys, thing


def test_a_warning_points_at_the_callers_line_also_from_the_background(root):
    with tk.Checkpointer(root, weights("nan")) as ckpt, pytest.warns(tk.CheckpointWarning) as caught:
        line = inspect.currentframe().f_lineno
        ckpt.maybe_save(1)
        ckpt.save(1)
        ckpt.restore()
    assert [(warning.filename, warning.lineno - line) for warning in caught] == [(__file__, n) for n in (1, 2, 3)]
