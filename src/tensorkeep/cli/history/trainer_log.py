"""The metrics of a checkpoint of Transformers' `Trainer`, which keeps them in a file of its own."""

import json
from contextlib import suppress

import msgspec

from tensorkeep.errors import CheckpointError
from tensorkeep.format.manifest import METADATA_LIMIT
from tensorkeep.storage.store import Readable

_FILE = "trainer_state.json"
_SPEEDS = ("_runtime", "_per_second", "_preparation_time")


class _State(msgspec.Struct):
    log_history: list[dict[str, object]]


def metrics(folder: Readable, after: int) -> dict[str, float]:
    """The last value of each metric that was logged later than step `after`. Empty without a sound log."""
    with suppress(CheckpointError, ValueError, RecursionError, OverflowError):
        # It may have NaN in it, which msgspec does not parse.
        state = msgspec.convert(json.loads(folder.get(_FILE, METADATA_LIMIT)), _State)
        return {
            name: float(value)
            for line in state.log_history
            if isinstance(step := line.get("step"), int) and step > after
            for name, value in line.items()
            if isinstance(value, int | float) and name not in ("step", "epoch") and not name.endswith(_SPEEDS)
        }
    return {}
