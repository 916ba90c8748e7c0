"""The compiled kernel and its twin in Python both do what xxhash and torch say."""

import mmap
import os
import random
from itertools import pairwise

import pytest
import torch
import xxhash

from tensorkeep.devices import kernel, memory


@pytest.fixture(params=["compiled", "python"])
def run(request):
    if request.param == "python":
        return kernel.run_in_python
    if not kernel.HASH_ADDRESS:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("the kernel is not compiled")
    return kernel.run


@pytest.mark.parametrize("seed", range(20))
def test_any_jobs_are_copied_and_hashed_chunk_by_chunk_and_no_other_byte_is_touched(run, seed):
    chance, jobs, rooms, checksums = random.Random(seed), [], [], []
    for _ in range(chance.randrange(6)):
        size = chance.choice([0, 1, 63, 4095, 4096, chance.randrange(1 << 15), chance.randrange(1 << 21)])
        data, position, skew = chance.randbytes(size), chance.randrange(1 << 40), chance.randrange(70)
        chunk, is_copied = chance.choice([0, 1 << 13, 1 << 19, 1 << 20]), chance.random() < 0.7
        room = bytearray(b"x" * skew + (bytes(size) if is_copied else data) + b"x" * 70)
        jobs.append(
            (memoryview(room)[skew:-70], memoryview(data) if is_copied else None, position, chunk, kernel.NO_SEARCH)
        )
        rooms.append((room, b"x" * skew + data + b"x" * 70))
        cuts = sorted({0, *range(-position % chunk, size, chunk), size}) if chunk else []
        checksums.append(b"".join(xxhash.xxh3_128_digest(data[start:stop]) for start, stop in pairwise(cuts)))
    assert run(jobs) == (checksums, False)
    assert all(room == wanted for room, wanted in rooms)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("allows_minus_infinity", [False, True])
def test_nan_and_infinity_are_found_wherever_they_are_and_nothing_else_is(run, dtype, allows_minus_infinity):
    limits, nan, inf = torch.finfo(dtype), float("nan"), float("inf")
    cases = {limits.max: False, limits.min: False, -0.0: False, nan: True, -nan: True, inf: True}
    for value, is_found in (cases | {-inf: not allows_minus_infinity}).items():
        for at in (0, 4097, -1):
            tensor = torch.linspace(-1, 1, 10_001).to(dtype)
            tensor[at] = value
            search, source = kernel.search_for(dtype, allows_minus_infinity), memory.bytes_of(tensor)
            assert run([(source, None, 0, 0, search)])[1] is is_found
            assert run([(memoryview(bytearray(len(source))), source, 0, 1 << 13, search)])[1] is is_found


@pytest.mark.parametrize("run", ["compiled"], indirect=True)
@pytest.mark.parametrize(("target", "error"), [(bytearray(3), ValueError), (b"read", BufferError)])
def test_a_job_that_would_write_where_it_may_not_is_refused(run, target, error):
    with pytest.raises(error):
        run([(memoryview(target), memoryview(b"four"), 0, 0, kernel.NO_SEARCH)])


@pytest.mark.parametrize("run", ["compiled"], indirect=True)
def test_a_mapped_file_that_is_cut_short_is_an_error_and_no_crash(run, tmp_path):
    (path := tmp_path / "file").write_bytes(b"x" * (1 << 20))
    with path.open("rb") as file:
        mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    os.truncate(path, 1 << 16)
    target = memoryview(bytearray(1 << 20))
    for _ in range(2):
        with pytest.raises(OSError, match="mapped file"):
            run([(target, mapped, 0, 1 << 17, kernel.NO_SEARCH)])
    assert run([(target[:9], mapped[:9], 0, 16, kernel.NO_SEARCH)]) == ([xxhash.xxh3_128_digest(b"x" * 9)], False)
