"""Finds the code blocks of a page and runs them in order, in the current folder, as a reader would."""

import doctest
import io
import os
import re
import shlex
import signal
import subprocess
import sys
import warnings
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
import torch
from markdown_it import MarkdownIt

import tensorkeep as tk
from tensorkeep import cli

REPOSITORY = Path(__file__).parents[2]
PAGES = {page.name: page for page in [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]}
# The folder that the docs pretend to be in.
HOME = "/data"
# A block may not name one of these unless its page's set-up has put something of the test's in its place.
_OUTSIDE = re.compile(r"""\w+://[^\s"']+|(?<=[\s"'=])(?:~|/\w)[^\s"']*""")
# What differs from run to run, or between processors: times, sizes that include an index, and trained losses.
_VARYING = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d|[\d.]+ kB|loss\W+\d\.\d{3,}")
# A block with this mark is a script that the reader saves, and runs later.
_SCRIPT = re.compile(r'python title="(\w+\.py)"')


def blocks(name):
    tokens = MarkdownIt().parse(PAGES[name].read_text(encoding="utf-8"))
    return [token for token in tokens if token.type in ("fence", "code_block")]


class Page:
    def __init__(self, name, bucket=None):
        self.name, self.cleanup = name, ExitStack()
        # What the Python blocks see, and leave behind.
        self.names = {"__name__": "__main__", "tk": tk, "torch": torch}
        # Addresses and absolute paths of the docs, and what stands in for each.
        self.places = {"s3://bucket": bucket} if bucket else {}
        # Blocks that cannot simply be run go to these, one each, in order.
        self.checks = []

    def run(self):
        kinds = {"python": self._python, "pycon": self._session, "sh": self._shell, "console": self._console}
        for block in blocks(self.name):
            where = f"{self.name}, line {block.map[0] + 1}"
            try:
                if block.info in kinds:
                    kinds[block.info](block.content)
                elif script := _SCRIPT.fullmatch(block.info):
                    Path(script[1]).write_text(self._local(block.content), encoding="utf-8")
                else:
                    assert self.checks, f"Nothing runs this block. Mark it as one of {list(kinds)}, or add a check."
                    self.checks.pop(0)(block.content)
            except BaseException as error:
                error.add_note(f"In the block at {where}")
                raise
        assert not self.checks, f"{self.name} has lost a block"

    def _local(self, code):
        def replace(match):
            known = [place for place in self.places if f"{match[0]}/".startswith((f"{place}/", f"{place}?"))]
            assert known, f"{match[0]} is outside the test. Add it to the page's places."
            return match[0].replace(known[0], self.places[known[0]], 1)

        return _OUTSIDE.sub(replace, code)

    def _python(self, code):
        exec(compile(self._local(code), self.name, "exec"), self.names)

    def _session(self, code):
        for example in doctest.DocTestParser().get_examples(code):
            assert self._local(example.source) == example.source
        session = doctest.DocTestParser().get_doctest(code.replace(HOME, os.getcwd()), self.names, self.name, None, 0)
        report = io.StringIO()
        result = doctest.DocTestRunner(verbose=False).run(session, out=report.write, clear_globs=False)
        assert result.attempted and not result.failed, report.getvalue()
        self.names = session.globs

    def _shell(self, code):
        for line in filter(None, code.splitlines()):
            status, printed = self._command(line)
            assert status == 0, f"{line}\n{printed}"

    def _console(self, code):
        before, *commands = re.split(r"^\$ ", code, flags=re.MULTILINE)
        assert commands and not before
        for command in commands:
            line, _, shown = command.partition("\n")
            _, printed = self._command(line)
            for place, ours in (self.places | {HOME: os.getcwd()}).items():
                printed = printed.replace(ours, place)
            assert _VARYING.sub("#", printed).split() == _VARYING.sub("#", shown).split(), f"{line}\n{printed}"

    def _command(self, line):
        match shlex.split(self._local(line), comments=True):
            case ["tensorkeep", "serve", root]:
                return self._serve(root)
            case ["tensorkeep", *words]:
                return _tensorkeep(words)
            case ["python", script] | [_, "python", script] if os.path.exists(script):
                return _in_bash(line)
            # CI itself runs the tests and the linters, and other tests run the demo, the benchmarks and the campaigns.
            case ["make", *words]:
                done = subprocess.run(["make", "--dry-run", *words], cwd=REPOSITORY, capture_output=True, text=True)
                # Make is content with a folder that has the target's name.
                return done.returncode or "/bin/" not in done.stdout, done.stdout + done.stderr
            # test_install.py builds and uses what this installs.
            case ["pip", "install", "."]:
                return 0, ""
        pytest.fail(f"Nothing runs this command: {line}")

    def _serve(self, root):
        """On a free port in place of the default one."""
        command = [sys.executable, "-m", "tensorkeep", "serve", root, "--bind", "127.0.0.1:0"]
        server = self.cleanup.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        self.cleanup.callback(server.kill)
        printed = server.stdout.readline()
        self.places[f"tk://{cli.serve.DEFAULT_BIND}"] = printed.split()[-1]
        return server.poll() or 0, printed


def _tensorkeep(words):
    """In this process, which has imported torch already."""
    with (
        mock.patch("sys.argv", ["tensorkeep", *words]),
        redirect_stdout(io.StringIO()) as printed,
        warnings.catch_warnings(),
        pytest.raises(SystemExit) as ended,
    ):
        cli.main()
    return ended.value.code, printed.getvalue()


def _in_bash(line):
    settings = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONUNBUFFERED": "1"}
    done = subprocess.run(
        ["bash", "-c", line], env=settings, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    # A terminal's shell says so.
    return done.returncode, done.stdout + "Killed" * (done.returncode == -signal.SIGKILL)
