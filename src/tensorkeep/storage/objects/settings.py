"""`storage_options` and the environment, as obstore's arguments."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from random import SystemRandom
from time import monotonic
from typing import Any

from tensorkeep.storage.objects import aws, azure

_VARIABLES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
_ENDPOINT = re.compile(r"(aws_|azure_|azure_storage_|google_)?(endpoint|endpoint_url(_s3)?|base_url)", re.I)
_SECRET = re.compile(r"key|secret|token|password|authorization", re.I)
_RETRIES = {"max_retries": 1000, "retry_timeout": timedelta(minutes=4)}
# obstore sees no progress in an upload, so this has to be enough for a slow one, and the retries have to outlast it.
UPLOAD_TIMEOUT = timedelta(minutes=10)
_UPLOAD_RETRIES = {"retry_timeout": UPLOAD_TIMEOUT + timedelta(minutes=1)}
_BACKOFF = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=10), "base": 4}
# By the start of a unit's name, as obstore reads a duration such as "2h 37min".
_UNITS = {"n": 1e-9, "u": 1e-6, "ms": 1e-3, "mil": 1e-3, "s": 1, "mo": 2.63e6, "M": 2.63e6, "m": 60, "h": 3600}
_UNITS |= {"d": 86400, "w": 604800, "y": 3.156e7}


@dataclass(frozen=True, repr=False)
class Settings:
    config: dict[str, Any]
    client: dict[str, Any]
    retries: dict[str, Any]
    upload_retries: dict[str, Any]
    credential_provider: Any
    secrets: list[str] = field(compare=False)

    @classmethod
    def of(cls, scheme: str, options: Mapping[str, Any], host: str = "") -> "Settings":
        config = {name: value for name, value in options.items() if value is not None}
        client = dict(config.pop("client_options", {}))
        wanted = dict(config.pop("retry_config", {}))
        wanted["backoff"] = _BACKOFF | wanted.get("backoff", {})
        provider = config.pop("credential_provider", None)
        config |= config.pop("config", {})
        trusted = None
        if scheme == "s3":
            config, provider, trusted = aws.complete(config, provider)
        elif scheme == "az":
            config, provider = azure.complete(config, provider, host)

        variables = [item for item in os.environ.items() if item[0].startswith(_VARIABLES[scheme])]
        named = [*config.items(), *variables, *client.get("default_headers", {}).items()]
        endpoints = [(name, str(value)) for name, value in named if _ENDPOINT.fullmatch(name)]
        for name, value in [item for item in endpoints if item[0] in config] or endpoints:
            if not value.startswith(("http://", "https://")):
                raise ValueError(f"{name} must start with https:// or http://.")
            if value.startswith("http://"):
                client.setdefault("allow_http", True)
        if trusted is False:
            client.setdefault("allow_invalid_certificates", True)
        elif trusted and "root_certificate" not in client:
            try:
                client["root_certificate"] = Path(str(trusted)).expanduser().read_bytes()
            except OSError as error:
                if not client.get("allow_http"):
                    raise ValueError(f"Cannot read {trusted}: {error.strerror}. Check AWS_CA_BUNDLE.") from None
        secrets = [value.strip() for name, value in named if _SECRET.search(name) and isinstance(value, str)]
        secrets = sorted(filter(None, secrets), key=len, reverse=True)
        return cls(config, client, _RETRIES | wanted, _RETRIES | _UPLOAD_RETRIES | wanted, provider, secrets)

    def seconds(self, name: str, default: float) -> float:
        """One of the client's timeouts, which obstore has found to be well formed."""
        if isinstance(value := self.client.get(name, timedelta()), timedelta):
            return value.total_seconds() or default
        spans = re.findall(r"([\d.]+)\s*([a-zA-Z]+)", value)
        return sum(float(n) * next(s for u, s in _UNITS.items() if unit.startswith(u)) for n, unit in spans) or default

    def pauses(self) -> Iterator[float]:
        """Seconds to wait before each retry of a request that has just failed, spread as obstore spreads them."""
        deadline = monotonic() + self.retries["retry_timeout"].total_seconds()
        backoff = self.retries["backoff"]
        least, most = backoff["init_backoff"].total_seconds(), backoff["max_backoff"].total_seconds()

        def series() -> Iterator[float]:
            pause = least
            for _ in range(self.retries["max_retries"]):
                if monotonic() > deadline:
                    return
                yield pause
                # The global generator is the training run's.
                pause = min(SystemRandom().uniform(least, pause * backoff["base"]), most)

        return series()
