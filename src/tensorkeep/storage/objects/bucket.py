"""Requests to one bucket: retried while the fault may pass, and explained when it does not."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from obstore.store import AzureStore, GCSStore, S3Store

from tensorkeep.errors import CheckpointError, StorageError
from tensorkeep.runtime import forks, interrupts
from tensorkeep.runtime.log import logger
from tensorkeep.storage.objects import s3
from tensorkeep.storage.objects.failures import Failure, diagnose, redact
from tensorkeep.storage.objects.settings import UPLOAD_TIMEOUT, Settings

if TYPE_CHECKING:
    from obstore import ObjectMeta

T = TypeVar("T")
Client = S3Store | GCSStore | AzureStore
_CLIENTS: dict[str, Callable[..., Client]] = {"s3": S3Store, "gs": GCSStore, "az": AzureStore}
# A retry or two is a store's daily life. More is worth a line, since the caller is left waiting.
_QUIET_RETRIES = 2
# For an address that has never answered, which is more likely mistyped than down.
_FIRST_CONTACT_RETRIES = 10
# Once a request has been retried in vain for this many seconds, the tidying right after it is not as patient.
_LONG_WAIT, _AFTERMATH = 60.0, 5.0

# The first process to make a request.
_runtime_owner = functools.cache(forks.Owner)


class Bucket:
    """The clients of one bucket, which all of its stores share. Any thread may make requests."""

    def __init__(self, scheme: str, name: str, options: Mapping[str, Any], host: str = "") -> None:
        self.scheme, self._name = scheme, name
        self.url = f"abfss://{name}@{host}" if host else f"{scheme}://{name}"
        self.settings = Settings.of(scheme, options, host)
        self._has_answered, self._gave_up = False, -math.inf
        self._connect_with(self.settings.config)
        self.signer = s3.Signer.of(self.settings) if scheme == "s3" else None

    def _connect_with(self, config: dict[str, Any]) -> None:
        self._config = config
        # obstore does not retry a reply that is cut short or a conditional put, so `request` does it all.
        self.client = self._connect({"timeout": "1day", "read_timeout": "30s"}, {"max_retries": 0})
        # Nothing comes back while a part goes out, so silence is no sign of a stall here.
        self.uploader = self._connect({"timeout": UPLOAD_TIMEOUT}, self.settings.upload_retries)

    def without_bulk_delete(self) -> Client:
        if self.scheme != "s3":
            return self.client
        return self._connect({"timeout": "30s"}, {"max_retries": 0}, disable_bulk_delete=True)

    def _connect(self, timeouts: dict[str, Any], retries: dict[str, Any], **more: Any) -> Client:
        try:
            return _CLIENTS[self.scheme](
                self._name,
                config=_overridden(self._config, **more),
                client_options=timeouts | self.settings.client,
                retry_config=retries,
                credential_provider=self.settings.credential_provider,
            )
        except Exception as error:
            reason = redact(str(error), self.settings.secrets)
        raise ValueError(f"Cannot set up {self.url}: {reason}. Check storage_options and the environment.")

    def request(self, action: str, key: str, send: Callable[[], T], *, again: Callable[[], bool] = lambda: True) -> T:
        """What `send` returns. After a passing fault it is called anew, for as long as `again` allows.

        `send` must look up its client each time, since the bucket may turn out to be in another region.
        """
        location = f"{self.url}/{key}"
        _refuse_fork(location)
        outcome = self._attempt(send)
        if isinstance(outcome, Failure) and self._follow(outcome) and again():
            outcome = self._attempt(send)
        started, pauses = monotonic(), self.settings.pauses()
        if started - self._gave_up < _AFTERMATH:
            pauses = itertools.islice(pauses, _QUIET_RETRIES)
        retries = 0
        while isinstance(outcome, Failure):
            self._has_answered |= outcome.status is not None
            # Credentials that have worked are being renewed, by a service that can be down for a moment too.
            may_pass = outcome.passing or (outcome.unsigned and self._has_answered)
            if not may_pass or not again():
                raise outcome.error(action, location)
            if (pause := next(pauses, None)) is None or (retries == _FIRST_CONTACT_RETRIES and not self._has_answered):
                if monotonic() - started > _LONG_WAIT:
                    self._gave_up = monotonic()
                raise outcome.error(action, location)
            retries += 1
            log = logger.info if retries <= _QUIET_RETRIES else logger.warning
            log("Cannot %s %s: %s. Trying again in %.1f s.", action, location, outcome.reason, pause)
            interrupts.sleep(pause)
            outcome = self._attempt(send)
        self._has_answered = True
        return outcome

    def head(self, key: str) -> "ObjectMeta":
        """For `request` to send."""
        try:
            return self.client.head(key)
        except Exception as error:
            if diagnose(error, ()).status not in (400, 404):
                raise
        # Only the reply to a GET has a body, which tells a missing object from a missing bucket, and says why a 400.
        return self.client.get(key).meta

    def _follow(self, failure: Failure) -> bool:
        """Turn to the bucket's own region, if the failure comes of asking another."""
        if self.scheme != "s3" or not failure.misdirected:
            return False
        if region := failure.region or s3.region_at(failure.misdirected, self.settings):
            self._connect_with(_overridden(self._config, region=region))
        return bool(region)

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


def _overridden(config: dict[str, Any], **values: Any) -> dict[str, Any]:
    """obstore refuses an option that is given in two spellings."""
    return {name: value for name, value in config.items() if name.lower().removeprefix("aws_") not in values} | values


def _refuse_fork(location: str) -> None:
    """obstore starts its threads once. A forked child has none of them, and would wait for ever."""
    if not _runtime_owner().is_here:
        raise StorageError(
            f"Cannot reach {location} from a process that was forked after its parent had used an object "
            'store. Start this process with multiprocessing\'s "spawn" or "forkserver" method.'
        )
