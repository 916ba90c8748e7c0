"""The shuffle of Hugging Face's streams, with a state that does not lose its buffer.

That shuffle works in rounds: it fills its buffer, hands out a random half, and keeps the rest. So all rows in it were
read in the last few rounds, about log2 of its size. The state names the start of the oldest of those rounds, and a
resume goes on from there, with stand-ins for the older rows, all of which have left by the time that it has caught up.
"""

import copy
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from tensorkeep.compat import streams


class _Shuffle(streams.StatefulStage):
    buffer_size: int
    generator: np.random.Generator

    def fresh_place(self) -> dict[str, Any]:
        # The start is a tuple, since `datasets` merges dicts and lists into the state that it has.
        return {"start": None, "outputs": 0}

    def __iter__(self) -> Iterator[Any]:
        return self._outputs(as_tables=False)

    def tables(self) -> Iterator[Any]:
        return self._outputs(as_tables=True)

    def _outputs(self, *, as_tables: bool) -> Iterator[Any]:
        place = self.place
        done = place["outputs"]
        for start, first, outputs in self._rounds(place["start"], as_tables):
            for number, output in enumerate(outputs, first + 1):
                if number > done:
                    place["start"], place["outputs"] = start, number
                    yield output

    def _rounds(self, start: Any, as_tables: bool) -> Iterator[tuple[Any, int, list[Any]]]:
        """For each round: where to start to get it again, the number of outputs before it, and its outputs."""
        source, rng, keep = self.ex_iterable, copy.deepcopy(self.generator), self.buffer_size // 2
        count = 0
        if start is not None:
            source_state, rng.bit_generator.state, count = copy.deepcopy(start)
            source.load_state_dict(source_state)
        items = source.iter_arrow() if as_tables else iter(source)
        # For each row in the buffer, the round in which it was read.
        read_in = np.zeros(0 if start is None else keep, dtype=np.int64)
        kept: Any = None
        starts, number, ended, key = {0: start}, 0, False, None
        while not ended:
            fresh, size, ended = [], len(read_in), True
            for item in items:
                key = item[0]
                fresh.append(item[1] if as_tables else item)
                size += len(item[1]) if as_tables else 1
                if size >= self.buffer_size:
                    ended = False
                    break
            if not size or (kept is None and not fresh):
                return
            if kept is None:
                kept = _take(fresh[0] if as_tables else fresh, read_in)
            order = rng.permutation(size)
            rows = _take(_joined([kept, *fresh]) if as_tables else kept + fresh, order)
            read_in = np.concatenate([read_in, np.full(size - len(read_in), number)])[order]
            leaving = size if ended else size - keep
            outputs = [(key, rows[:leaving])] if as_tables else rows[:leaving]
            oldest = int(read_in.min())
            starts = {round_: state for round_, state in starts.items() if round_ >= oldest}
            yield starts[oldest], count, outputs
            kept, read_in, count, number = rows[leaving:], read_in[leaving:], count + len(outputs), number + 1
            starts[number] = (source.state_dict(), rng.bit_generator.state, count)

    # `datasets` makes a stage anew for each epoch, rank and worker, and would make one of its own class.
    def shift_rngs(self, *args: Any, **kwargs: Any) -> Any:
        return exact_shuffle(streams.shuffle_class().shift_rngs(self, *args, **kwargs))

    def shuffle_data_sources(self, *args: Any, **kwargs: Any) -> Any:
        return exact_shuffle(streams.shuffle_class().shuffle_data_sources(self, *args, **kwargs))

    def shard_data_sources(self, *args: Any, **kwargs: Any) -> Any:
        return exact_shuffle(streams.shuffle_class().shard_data_sources(self, *args, **kwargs))


def _take(rows: Any, indices: Any) -> Any:
    return [rows[index] for index in indices.tolist()] if isinstance(rows, list) else rows.take(indices)


def _joined(tables: list[Any]) -> Any:
    import pyarrow

    return pyarrow.concat_tables(tables)


@cache
def _stage_class() -> Any:
    return type("ExactShuffle", (_Shuffle, streams.shuffle_class()), {})


def exact_shuffle(stage: Any) -> Any:
    return _stage_class()(stage.ex_iterable, stage.buffer_size, stage.generator)


@cache
def matches_installed() -> bool:
    """Whether the installed `datasets` shuffles as this module does. Its releases differ in that."""
    import datasets

    table = datasets.Dataset.from_dict({"n": range(45)}).to_iterable_dataset(num_shards=2)
    try:
        for source in (table, table.map(dict)):
            stream = source.shuffle(seed=0, buffer_size=9)
            stream.set_epoch(1)
            if list(stream) != list(streams.with_shuffles(stream, exact_shuffle)):
                return False
    except (AttributeError, TypeError, LookupError):
        return False
    return True
