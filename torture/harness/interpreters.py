"""Forks in the place of new interpreters, which would each take seconds to import torch."""

import multiprocessing
import os
import runpy
import subprocess
import sys
from collections.abc import Sequence
from typing import Any


class ForkedModule(subprocess.Popen):  # type: ignore[type-arg]
    """Runs `python -m module arguments` in a fork, which has only the descriptors that it is passed.

    It stays in its parent's process group and keeps its tap, so a kill and a record cover it.
    """

    def _execute_child(
        self, command: Sequence[str], _: Any, __: Any, ___: Any, passed: Sequence[int], *rest: Any
    ) -> None:
        module, *arguments = command[command.index("-m") + 1 :]
        self.pid, self._child_created = os.fork(), True
        if self.pid:
            return
        try:
            # Inherited objects still count on their numbers, so those are not made free for other files.
            nowhere = os.open(os.devnull, os.O_RDWR)
            for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {1, 2, nowhere, *passed}:
                os.dup2(nowhere, descriptor)
            # A new interpreter has a temporary folder of its own, which it may delete.
            vars(multiprocessing.current_process())["_config"].pop("tempdir", None)
            sys.argv = [module, *arguments]
            runpy.run_module(module, run_name="__main__")
        finally:
            os._exit(0)
