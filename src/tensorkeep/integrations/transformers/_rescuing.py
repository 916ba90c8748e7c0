"""What a rescue needs beside the tensors: the trainer's own state as of the mark, and a folder to publish."""

import copy
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.trainer_callback import ExportableState

from tensorkeep.errors import CorruptError
from tensorkeep.integrations.transformers import _folders
from tensorkeep.integrations.transformers._folders import OutputFolder, folder_name
from tensorkeep.run.writer import saved_already
from tensorkeep.session.destinations import Folder
from tensorkeep.session.schemes import place_at


class TrainerNotes:
    """What `trainer_state.json` would hold now. The training thread makes it at each step, so the log is not copied."""

    def __init__(self, trainer: Any, output_dir: str) -> None:
        self.output_dir, self._state = output_dir, copy.copy(trainer.state)
        self._lines = len(self._state.log_history)
        self._state.stateful_callbacks = known = dict(self._state.stateful_callbacks)
        for callback in (*trainer.callback_handler.callbacks, trainer.control):
            if isinstance(callback, ExportableState):
                name, own = type(callback).__name__, copy.deepcopy(callback.state())
                known[name] = [*known[name], own] if isinstance(known.get(name), list) else own

    def write(self, folder: Path) -> None:
        self._state.log_history = self._state.log_history[: self._lines]
        self._state.save_to_json(str(folder / _folders.STATE))


class RescuedFolder(Folder):
    """A draft of its own, since the training thread may be filling another. Only the rescue's thread uses it."""

    def __init__(self, output: OutputFolder, step: int) -> None:
        self._output, self._step, self._draft = output, step, output.drafts / "rescue"
        self._failure: Exception | None = None
        super().__init__(place_at(self._draft), among_others=True, then=self._publish)

    def begin(self, notes: TrainerNotes, *, may_replace: bool) -> None:
        """On the leader."""
        with suppress(CorruptError):
            if (folder := self._output.root / folder_name(self._step)).exists() and not may_replace:
                _folders.examine(folder)
                raise saved_already(folder)
        if not self._output.is_open:
            self._output.open()
        self._draft.mkdir(exist_ok=True)
        notes.write(self._draft)

    def _publish(self) -> None:
        try:
            self._output.publish(self._step, [], self._draft)
        except Exception as error:
            self._failure = error

    def flush(self, *, together: bool, quietly: bool) -> None:
        if self._failure:
            raise self._failure
