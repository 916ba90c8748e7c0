"""Compiles the optional kernel. Without a C compiler or Python's headers, the package does the same work in Python."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE, LIBRARY = "src/tensorkeep/devices/_kernel.c", "src/tensorkeep/devices/_kernel.abi3.so"


class KernelHook(BuildHookInterface):
    def initialize(self, version, build_data):
        library = Path(self.root, LIBRARY)
        # A running job may have the old file mapped, so the new one takes its name only.
        partial = library.with_suffix(f".{os.getpid()}.so")
        command = [*shlex.split(os.environ.get("CC", "cc")), "-O3", "-shared", "-fPIC", SOURCE, "-o", partial]
        command += ["-I", sysconfig.get_path("include"), *["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")]
        try:
            subprocess.run(command, cwd=self.root, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The kernel is not compiled, so saves will take the GIL more often: {error}")
            return
        partial.replace(library)
        build_data["artifacts"].append(LIBRARY)
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"cp311-abi3-{platform}")
