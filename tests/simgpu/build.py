"""Compiles the simulator, once for each kind, version of its source and version of torch."""

import hashlib
import importlib.metadata
import importlib.util
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
_SOURCE = Path(__file__).with_name("native")
_FLAGS = {
    # With the driver's name, it also answers those who ask for that library.
    "cuda": ["-DKEY=CUDA", "-Wl,-soname,libcuda.so.1"],
    "other": ["-DKEY=PrivateUse1", "-DOTHER"],
}
KINDS = list(_FLAGS)


def library(kind):
    torch = Path(importlib.util.find_spec("torch").origin).parent
    sources = [file.read_text() for file in sorted(_SOURCE.iterdir())]
    key = hashlib.sha256(repr([sources, _FLAGS[kind], importlib.metadata.version("torch")]).encode()).hexdigest()
    built = ROOT / "build" / "simgpu" / f"{kind}-{key[:16]}.so"
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=built.parent) as folder:
            draft = Path(folder, built.name)
            command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", *_FLAGS[kind], "-isystem", torch / "include"]
            command += [_SOURCE / "library.cpp", "-o", draft, f"-L{torch / 'lib'}", "-ltorch_cpu", "-lc10"]
            subprocess.run(command, check=True)
            draft.replace(built)
    return built
