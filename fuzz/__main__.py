"""Fuzzes each target in a process of its own, under caps on memory and time. Exits with 1 on a finding."""

import argparse
import multiprocessing
import random
import resource
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

import atheris
import psutil
import torch

with atheris.instrument_imports(include=["tensorkeep"], enable_loader_override=False):
    from fuzz import mutations, seeds
    from fuzz.targets import TARGETS

LARGEST_INPUT = 1 << 15
# For one input, beyond what the process has before the first.
SECONDS, MEGABYTES = 5, 512


def fuzz(name: str, saved: list[Path], scratch: Path, options: argparse.Namespace, executions: Any) -> None:
    """Never returns: libFuzzer ends the process. It stops at a crash or a hang, and goes on after an exception."""
    corpus, findings = options.out / name / "corpus", options.out / name / "findings"
    for folder in (corpus, findings, scratch):
        folder.mkdir(parents=True, exist_ok=True)
    seen = set()

    def test(data: bytes) -> None:
        executions.value += 1
        try:
            target.accepts(data)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = ([frame for frame in frames if "tensorkeep" in Path(frame.filename).parts] or frames)[-1]
            if (kind := f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}") not in seen:
                seen.add(kind)
                (findings / kind).write_bytes(data)
                traceback.print_exc()

    def mutate(data: bytes, limit: int, seed: int) -> bytes:
        chance = random.Random(seed)
        if chance.random() < 0.2:
            return bytes(atheris.Mutate(data, limit))
        return mutations.mutate(data, target.syntax, chance)[:limit]

    with TARGETS[name](saved, scratch) as target:
        for number, seed in enumerate(target.seeds):
            (corpus / f"seed-{number}").write_bytes(seed)
        memory = psutil.Process().memory_info()
        # libFuzzer's malloc_limit_mb works only with a sanitizer, and memory that is never touched is not resident.
        resource.setrlimit(resource.RLIMIT_DATA, (memory.data + (MEGABYTES << 20),) * 2)
        flags = {
            "max_total_time": options.seconds,
            "seed": options.seed,
            "max_len": LARGEST_INPUT,
            "timeout": SECONDS,
            "rss_limit_mb": (memory.rss >> 20) + MEGABYTES,
            "malloc_limit_mb": MEGABYTES,
            "artifact_prefix": f"{findings}/",
            # One mutation is up to three changes already, and more seldom get past the first check.
            "mutate_depth": 1,
            "verbosity": 0,
        }
        # Findings of earlier runs are tried again, and kept only if they still are ones.
        for file in findings.iterdir():
            file.rename(corpus / file.name)
        arguments = [name, str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
        atheris.Setup(arguments, test, custom_mutator=mutate)
        atheris.Fuzz()


def main() -> int:
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="target", help=f"of {', '.join(TARGETS)}; all by default")
    parser.add_argument("--seconds", type=int, default=60, help="for each target (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=1, help="of the mutations; 0 for a random one")
    parser.add_argument("--out", type=Path, default=Path(".fuzz"), help="for the corpus and the findings")
    options = parser.parse_args()
    if unknown := [name for name in options.targets if name not in TARGETS]:
        parser.error(f"there is no target {unknown[0]!r}; choose from {', '.join(TARGETS)}")
    if options.seconds < 1:
        parser.error("--seconds must be 1 or more")

    torch.set_num_threads(1)
    context, rows, failed = multiprocessing.get_context("fork"), [], False
    with tempfile.TemporaryDirectory() as scratch:
        saved = seeds.checkpoints(Path(scratch, "seeds"))
        for name in options.targets or TARGETS:
            executions = context.RawValue("Q")
            child = context.Process(target=fuzz, args=(name, saved, Path(scratch, name), options, executions))
            child.start()
            child.join()
            found = [str(file) for file in sorted((options.out / name / "findings").glob("*"))]
            found += [f"the process ended with {child.exitcode}"] if child.exitcode and not found else []
            rows += [f"{name:<12} {executions.value:>10,} {len(found):>9}", *(f"    {line}" for line in found)]
            failed |= bool(found)
    print(f"{'target':<12} {'executions':>10} {'findings':>9}", *rows, sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
