"""What one run of the script has reported."""

from dataclasses import dataclass, field
from typing import TypeVar

from tensorkeep.check.protocol import Event, Inspected, Measured, Point, Restored, Saved

Kind = TypeVar("Kind", bound=Event)


@dataclass
class Trace:
    """Only the command's main thread touches it."""

    events: list[Event] = field(default_factory=list)
    # The highest count of steps that a rank has reached.
    count: int = 0
    # The command's exit code, or `None` if the check has ended it.
    code: int | None = None
    # The last lines that it printed.
    output: str = ""

    def add(self, event: Event) -> None:
        self.events.append(event)
        if isinstance(event, Measured):
            self.count = max(self.count, event.count)

    def all(self, kind: type[Kind]) -> list[Kind]:
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def stop(self) -> Point | None:
        """The save at which the run was stopped, or would have been."""
        return next((saved.point for saved in self.all(Saved) if saved.is_stop), None)

    @property
    def restores(self) -> list[Restored]:
        """Those from checkpoints that the check's runs have written."""
        return [restored for restored in self.all(Restored) if restored.is_own]

    def measurements(self) -> dict[tuple[int, int, str], Measured]:
        """By count, rank and subject, in that order."""
        return dict(sorted({(m.count, m.rank, m.subject): m for m in self.all(Measured)}.items()))

    def inspections(self) -> dict[int, Inspected]:
        """Each rank's last."""
        return {inspected.rank: inspected for inspected in self.all(Inspected)}

    def step(self, count: int) -> int:
        """The number by which a user knows a step. It goes by the nearest save."""
        points = [saved.point for saved in self.all(Saved)]
        near = min(points, key=lambda point: abs(point.count - count), default=None)
        return near.step + count - near.count if near else count
