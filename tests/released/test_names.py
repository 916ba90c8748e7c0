"""Programs written against a release keep working: no public name, argument or flag goes away or moves.

`public.txt` lists them. To add new ones, run `python -m tests.released.test_names > tests/released/public.txt`.
"""

import importlib
import inspect
import tempfile
from pathlib import Path

import typer

import tensorkeep as tk
from tensorkeep.cli import app

MODULES = [
    "",
    ".wire",
    ".experts",
    ".integrations.dcp",
    ".integrations.accelerate",
    ".integrations.lightning",
    ".integrations.deepspeed",
    ".integrations.transformers",
]
# Users get these objects, and do not make them or call this.
INTERNAL = (".Checkpoint.__init__", ".MPFuture.__init__", ".select")


def arguments(name, function):
    for position, argument in enumerate(inspect.signature(function).parameters.values()):
        place = "" if argument.kind >= argument.VAR_POSITIONAL else f"{position}: "
        default = "" if argument.default is argument.empty else f"={argument.default!r}"
        yield f"{name}({place}{argument.name}{default})"


def members(name, thing):
    if name.endswith(INTERNAL):
        return
    yield name
    if inspect.isfunction(thing):
        yield from arguments(name, thing)
    for base in thing.__mro__ if inspect.isclass(thing) else ():
        for key, member in vars(base).items() if base.__module__.startswith("tensorkeep") else ():
            if key == "__init__" or not key.startswith("_"):
                yield from members(f"{name}.{key}", getattr(member, "__func__", member))


def surface():
    for suffix in MODULES:
        module = importlib.import_module(f"tensorkeep{suffix}")
        for name in module.__all__:
            yield from members(f"{module.__name__}.{name}", getattr(module, name))
    with tempfile.TemporaryDirectory() as folder, tk.Checkpointer(folder, {"a": 1}) as ckpt:
        for result in (ckpt.save(1).result(), ckpt.restore()):
            yield from (f"tensorkeep.{type(result).__name__}.{key}" for key in vars(result) if key[0] != "_")
        yield from (f"tensorkeep.Checkpointer.stats.{key}" for key in ckpt.stats)
    program = typer.main.get_command(app)
    yield from (f"tensorkeep {flag}" for option in program.params for flag in option.opts)
    for name, command in program.commands.items():
        yield f"tensorkeep {name}"
        yield from (f"tensorkeep {name} {flag}" for option in command.params for flag in option.opts if flag[0] == "-")


def test_the_public_surface_is_the_listed_one():
    assert set(surface()) == set((Path(__file__).parent / "public.txt").read_text(encoding="utf-8").splitlines())


if __name__ == "__main__":
    print(*sorted(set(surface())), sep="\n")
