"""A future that is safe under Ctrl-C, and knows whether its failure has been heard of."""

import asyncio
from collections.abc import Generator
from concurrent import futures
from typing import Any, TypeVar

from tensorkeep.runtime import interrupts

Result = TypeVar("Result")


class Pending(futures.Future[Result]):
    """A future that can also be awaited, and cannot be cancelled. Any thread may wait for it."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        # Whether the program has asked for the outcome, and whether it has had the failure raised at it.
        self.was_seen = self.was_raised = False

    def done(self) -> bool:
        # Without the lock, which Ctrl-C could leave taken.
        return self._state == "FINISHED"

    @interrupts.held()
    def failure(self, timeout: float | None = None) -> BaseException | None:
        """Like `exception`, for tensorkeep's own use: the program has still not seen it."""
        interrupts.wait(lambda seconds: futures.wait([self], seconds).done, timeout)
        interrupts.deliver()
        return super().exception(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = self.failure(timeout)
        self.was_seen = True
        return error

    @interrupts.held()
    def result(self, timeout: float | None = None) -> Result:
        self.was_raised = self.exception(timeout) is not None
        return super().result()

    def __await__(self) -> Generator[Any, None, Result]:
        try:
            return (yield from asyncio.wrap_future(self).__await__())
        except Exception:
            self.was_raised = True
            raise
