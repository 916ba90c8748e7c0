"""Takes each wait for a device out of the source in turn, and checks that some test fails without it.

Run `python -m tests.simgpu cuda -m tests.gpu.waits` after a change to the order of copies. Unknown arguments replace
the default ones for pytest.
"""

import argparse
import ast
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src"
# Methods that are called `wait_for` wait for threads.
WAITS = re.compile(r"wait_for|.*(\.(wait_stream|synchronize|follow_training|check_last)|ordering\.hold)")


def mutants():
    """Yields a file, a line in it, and the file's code without the wait on that line."""
    for file in sorted(SOURCE.rglob("*.py")):
        tree = ast.parse(file.read_text())
        for node in list(ast.walk(tree)):
            if isinstance(node, ast.Call) and WAITS.fullmatch(ast.unparse(function := node.func)):
                node.func = ast.parse("lambda *args, **kwargs: None", mode="eval").body
                yield file.relative_to(SOURCE), node.lineno, ast.unparse(tree)
                node.func = function


def run_tests(source, arguments):
    sys.path.insert(0, str(source))
    with (source / "output").open("w") as output:
        os.dup2(output.fileno(), sys.stdout.fileno())
    sys.exit(pytest.main(["-x", "-rfE", "--show-capture=no", "-p", "no:cacheprovider", *arguments]))


def first_failure(arguments, file=None, code=None):
    # Each run is forked from a server that has imported torch, but not tensorkeep.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.fsdp"])
    with tempfile.TemporaryDirectory() as folder:
        source = shutil.copytree(SOURCE, Path(folder, "src"))
        if file:
            (source / file).write_text(code)
        process = context.Process(target=run_tests, args=(source, arguments))
        process.start()
        process.join()
        output = (source / "output").read_text()
    failed = (line.split()[1] for line in output.splitlines() if line.startswith(("FAILED ", "ERROR ")))
    return next(failed, f"exit code {process.exitcode}") if process.exitcode else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the waits to take out, such as staging.py:74")
    options, arguments = parser.parse_known_args()
    arguments = arguments or ["tests/gpu", "--ignore", "tests/gpu/libraries"]
    if failure := first_failure(arguments):
        sys.exit(f"The tests fail with every wait in place: {failure}")
    unnoticed = 0
    for file, line, code in mutants():
        if not re.search(options.only, f"{file}:{line}"):
            continue
        failure = first_failure(arguments, file, code)
        unnoticed += failure is None
        print(f"{file}:{line}: {failure or 'NO TEST FAILS'}", flush=True)
    sys.exit(f"Waits that no test needs: {unnoticed}" if unnoticed else 0)


if __name__ == "__main__":
    main()
