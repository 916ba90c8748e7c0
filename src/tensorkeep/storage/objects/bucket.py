"""Requests to one bucket: retried while the fault may pass, and explained when it does not."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from obstore.store import AzureStore, GCSStore, S3Store

from tensorkeep.errors import CheckpointError, StorageError
from tensorkeep.runtime import forks, interrupts
from tensorkeep.runtime.log import logger
from tensorkeep.storage.objects.failures import Failure, diagnose, redact
from tensorkeep.storage.objects.settings import Settings

T = TypeVar("T")
Client = S3Store | GCSStore | AzureStore
_CLIENTS: dict[str, Callable[..., Client]] = {"s3": S3Store, "gs": GCSStore, "az": AzureStore}
# A retry or two is a store's daily life. More is worth a line, since the caller is left waiting.
_QUIET_RETRIES = 2

# The first process to make a request.
_runtime_owner = functools.cache(forks.Owner)


class Bucket:
    """The clients of one bucket, which all of its stores share. Any thread may make requests."""

    def __init__(self, scheme: str, name: str, options: Mapping[str, Any]) -> None:
        self.scheme = scheme
        self.url = f"{scheme}://{name}"
        self.settings = Settings.of(scheme, options)
        # obstore does not retry a reply that is cut short or a conditional put, so `request` does it all.
        self.client = self._connect(name, {"timeout": "10min", "read_timeout": "30s"}, {"max_retries": 0})
        # Only obstore can send one part again. Nothing comes back while a part goes out, so silence is
        # no sign of a stall there.
        self.uploader = self._connect(name, {"timeout": "2min"}, self.settings.retries)

    def _connect(self, name: str, timeouts: dict[str, str], retries: dict[str, Any]) -> Client:
        try:
            return _CLIENTS[self.scheme](
                name,
                config=self.settings.config,
                client_options=timeouts | self.settings.client,
                retry_config=retries,
                credential_provider=self.settings.credential_provider,
            )
        except Exception as error:
            reason = redact(str(error), self.settings.secrets)
        raise ValueError(f"Cannot set up {self.url}: {reason}. Check storage_options and the environment.")

    def request(self, action: str, key: str, send: Callable[[], T], *, again: Callable[[], bool] = lambda: True) -> T:
        """What `send` returns. After a passing fault it is called anew, for as long as `again` allows."""
        location = f"{self.url}/{key}"
        _refuse_fork(location)
        pauses = self.settings.pauses()
        retries = 0
        while isinstance(outcome := self._attempt(send), Failure):
            if not outcome.passing or not again() or (pause := next(pauses, None)) is None:
                raise outcome.error(action, location)
            retries += 1
            log = logger.info if retries <= _QUIET_RETRIES else logger.warning
            log("Cannot %s %s: %s. Trying again in %.1f s.", action, location, outcome.reason, pause)
            interrupts.sleep(pause)
        return outcome

    def _attempt(self, send: Callable[[], T]) -> T | Failure:
        try:
            return send()
        except (CheckpointError, MemoryError):
            raise
        # A Rust panic is no `Exception`. Returning leaves the error out of the chain of the one we raise.
        except BaseException as error:
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            return diagnose(error, self.settings.secrets)


def _refuse_fork(location: str) -> None:
    """obstore starts its threads once. A forked child has none of them, and would wait for ever."""
    if not _runtime_owner().is_here:
        raise StorageError(
            f"Cannot reach {location} from a process that was forked after its parent had used an object "
            'store. Start this process with multiprocessing\'s "spawn" or "forkserver" method.'
        )
