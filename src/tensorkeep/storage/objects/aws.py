"""S3's options, completed as the `aws` command would: from its variables, and through botocore from its profiles."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tensorkeep.errors import MissingExtraError, StorageError
from tensorkeep.runtime import forks

# What pandas and fsspec users write.
_SPELLINGS = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "anon": "skip_signature",
    "region_name": "region",
    "profile_name": "profile",
    "aws_profile": "profile",
    "AWS_PROFILE": "profile",
}
# Options that tell obstore itself where to get credentials.
_OBSTORE_SOURCES = ("metadata_endpoint", "imdsv1_fallback", "sts_endpoint")
_ROLE_SOURCES = ("web_identity_token_file", "container_credentials_relative_uri", "container_credentials_full_uri")
# botocore renews credentials that have less than this left.
_VALIDITY = timedelta(minutes=10)
NO_CREDENTIALS = (
    "No credentials are set: put them in the environment or in storage_options. "
    "Profiles in ~/.aws are read if botocore is installed."
)


@dataclass(frozen=True, repr=False)
class _Keys:
    """A credential provider, which is the one way to keep obstore from adding the environment's session token."""

    key: str
    secret: str

    def __call__(self) -> dict[str, Any]:
        return {"access_key_id": self.key, "secret_access_key": self.secret, "token": None, "expires_at": None}


@dataclass(frozen=True)
class _Profile:
    """A credential provider that asks botocore. Any thread may call it."""

    name: str | None
    session: forks.PerProcess[Any] = field(compare=False, repr=False)

    def __call__(self) -> dict[str, Any]:
        if (credentials := self.session.get().get_credentials()) is None:
            _no_credentials()
        keys = credentials.get_frozen_credentials()
        return _Keys(keys.access_key, keys.secret_key)() | {
            "token": keys.token,
            "expires_at": datetime.now(UTC) + _VALIDITY,
        }


def _no_credentials() -> None:
    raise StorageError(NO_CREDENTIALS)


def _session(profile: str | None, region: str | None) -> Any:
    from botocore.session import Session

    session = Session(profile=profile)
    # botocore needs a region to ask for a role's credentials, and does not read AWS_REGION.
    session.set_config_variable("region", region or session.get_config_variable("region") or "us-east-1")
    return session


def _plain(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name.lower().removeprefix("aws_"): value for name, value in config.items()}


def effective(config: Mapping[str, Any]) -> dict[str, Any]:
    """What obstore sees: the options over the variables, in lower case and without "aws_"."""
    return _plain({name: value for name, value in os.environ.items() if name.startswith("AWS_") and value}) | _plain(
        config
    )


def complete(config: dict[str, Any], provider: Any) -> tuple[dict[str, Any], Any, str | bool | None]:
    """obstore's configuration and credential provider, and the file of certificates to trust (`False`: any)."""
    config |= config.pop("client_kwargs", {})
    config = {_SPELLINGS.get(name, name): value for name, value in config.items() if value is not None}
    profile, verify = config.pop("profile", None), config.pop("verify", None)
    config, provider = _over_environment(config, provider)
    known, shared = effective(config), dict[str, Any]()
    # Keys in the options may be another account's than the profile's endpoint.
    if profile or not (provider or "access_key_id" in _plain(config)):
        is_anonymous = str(known.get("skip_signature")).lower() in ("true", "1")
        has_keys = "access_key_id" in (_plain(config) if profile else known)
        has_source = not profile and (known.keys() & _OBSTORE_SOURCES or _plain(config).keys() & _ROLE_SOURCES)
        shared, found = _from_profile(profile, not (provider or is_anonymous or has_keys or has_source), known)
        provider = provider or found
    if shared.get("region") and not known.keys() & {"region", "default_region"}:
        config["region"] = shared["region"]
    if shared.get("endpoint_url") and not known.keys() & {"endpoint", "endpoint_url", "endpoint_url_s3"}:
        config["endpoint"] = shared["endpoint_url"]
    return config, provider, (known.get("ca_bundle") or shared.get("ca_bundle")) if verify in (None, True) else verify


def _from_profile(profile: str | None, needs_keys: bool, known: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """The profile's settings for S3, and the provider of its credentials if they are needed."""
    named = profile or known.get("profile") or known.get("default_profile")
    if not needs_keys and not named and not Path(known.get("config_file", "~/.aws/config")).expanduser().is_file():
        return {}, None
    if find_spec("botocore") is None:
        if profile:
            raise MissingExtraError(
                f"The AWS profile {profile!r} is read through botocore, which is not installed. "
                "Run pip install botocore.",
                name="botocore",
            )
        # obstore would ask the machine's identity service, although that is turned off.
        is_off = known.get("ec2_metadata_disabled", "").lower() == "true" and not known.keys() & _ROLE_SOURCES
        return {}, _no_credentials if needs_keys and is_off else None
    from botocore.exceptions import BotoCoreError

    session = forks.PerProcess(partial(_session, profile, known.get("region") or known.get("default_region")))
    try:
        shared = dict(session.get().get_scoped_config())
        services = session.get().full_config.get("services", {}).get(shared.get("services"), {})
    except BotoCoreError as error:
        if not (profile or needs_keys):
            return {}, None
        raise ValueError(f"{error}. Check AWS_PROFILE, profile in storage_options, and ~/.aws/config.") from None
    return shared | services.get("s3", {}), _Profile(named, session) if needs_keys else None


def _over_environment(config: dict[str, Any], provider: Any) -> tuple[dict[str, Any], Any]:
    """obstore merges S3's variables with the options name by name, which would mix two accounts."""
    given = _plain(config)
    endpoint = given.get("endpoint", given.get("endpoint_url"))
    if endpoint and "AWS_ENDPOINT_URL_S3" in os.environ and "endpoint_url_s3" not in given:
        config = config | {"aws_endpoint_url_s3": endpoint}
    key, secret = given.get("access_key_id"), given.get("secret_access_key")
    is_other_account = key and secret and key != os.environ.get("AWS_ACCESS_KEY_ID")
    if is_other_account and "AWS_SESSION_TOKEN" in os.environ and not given.keys() & {"token", "session_token"}:
        provider = provider or _Keys(str(key), str(secret))
    return config, provider


def keys_of(config: Mapping[str, Any], provider: Any) -> Any:
    """A provider of the credentials that obstore signs with, or `None` where only obstore knows them."""
    known = effective(config)
    if provider or not known.keys() >= {"access_key_id", "secret_access_key"}:
        return provider
    given = _plain(config)
    token = given.get("session_token", given.get("token", known.get("session_token", known.get("token"))))
    return partial(dict, _Keys(known["access_key_id"], known["secret_access_key"])() | {"token": token})
