import pytest

from tensorkeep.compat import frames


class Asking:
    def __iter__(self):
        return self

    def __next__(self):
        return frames.is_unguarded_next(*frames.calling_instruction())


def plain(items):
    return next(items)


def in_with(items):
    with memoryview(b""):
        return next(items)


def in_try(items):
    try:
        return next(items)
    except Exception:
        return None


def in_for(items):
    for item in items:
        return item


@pytest.mark.parametrize(
    ("take", "wanted"),
    [(plain, True), (in_with, True), (in_try, False), (in_for, False), (lambda items: next(items, None), False)],
)
def test_the_bytecode_tells_a_bare_next_also_once_python_has_specialised_it(take, wanted):
    assert {take(Asking()) for _ in range(100)} == {wanted}
