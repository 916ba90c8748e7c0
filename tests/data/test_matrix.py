"""Stop anywhere, resume in fresh objects, and get every batch, loss and weight of the whole run."""

import pytest

from tests.data.fresh import in_fresh_process
from tests.data.parts import LOADERS
from tests.data.training import Training, all_resumed, resumed, uninterrupted

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")

# The loader, its workers, and how many steps lie between stops. Starting workers is what takes time.
CASES = [
    *((loader, "none", 1) for loader in LOADERS),
    *((loader, "two", 1) for loader in ("shuffle", "iterable")),
    *((loader, "persistent", 1) for loader in ("shuffle", "marked")),
    *((loader, "two", 7) for loader in ("generator", "lazy", "unbatched eager", "marked iterator", "subclass")),
    *(
        (loader, "persistent", 3)
        for loader in ("distributed", "buckets", "map with state", "iterable drop_last", "marked once")
    ),
]


@pytest.mark.parametrize(("loader", "workers", "stride"), CASES)
def test_a_run_resumed_at_any_step_is_the_run_of_the_bare_loader(tmp_path, loader, workers, stride):
    log = uninterrupted(tmp_path, loader, workers)
    assert log == list(Training(loader, workers, seed=0, bare=True).events(0))

    for step in range(stride - 1, len(log) + 1, stride):
        assert resumed(tmp_path, loader, workers, step) == log[step:], f"resumed at {step}"


@pytest.mark.parametrize(
    ("loader", "workers"),
    [
        *((loader, "none") for loader in ("shuffle", "lazy", "iterable", "marked once")),
        ("shuffle", "two"),
        *((loader, "persistent") for loader in ("lazy", "iterable", "torchdata iterable")),
    ],
)
def test_a_resumed_run_can_be_stopped_and_resumed_again(tmp_path, loader, workers):
    log = uninterrupted(tmp_path, loader, workers)

    for step, more in [(3, 0), (3, 1), (4, 1), (6, 1), (7, 4)]:
        first = resumed(tmp_path, loader, workers, step, stop_after=more)
        assert first + resumed(tmp_path, loader, workers, 1000) == log[step:], f"at {step}, then {more} on"


def test_a_fresh_process_resumes_exactly_also_with_spawned_workers(tmp_path):
    jobs, wanted = [], []
    for loader, workers, resumed_with, steps in [
        ("shuffle", "none", "none", [2, 4, 5]),
        ("lazy", "two", "two", [1, 8]),
        ("torchdata", "two", "two", [6]),
        ("iterable", "persistent", "persistent", [7]),
        ("marked iterator", "two", "two", [3]),
        ("own functions", "persistent", "spawn", [6]),
    ]:
        log = uninterrupted(tmp_path / loader, loader, workers)
        assert log == list(Training(loader, workers, seed=0, bare=True).events(0))
        jobs += [[str(tmp_path / loader), loader, resumed_with, step] for step in steps]
        wanted += [log[step:] for step in steps]

    assert in_fresh_process(all_resumed, jobs) == wanted
