"""Azure's options, completed from a connection string, or with the sign-in that azure-identity finds."""

import os
import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from tensorkeep.runtime import forks

_CONNECTION = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
}
# Names with which obstore has credentials of its own, and those that tell it which identity to ask for.
_CREDENTIAL = re.compile(r"(account|access|master|sas)_key|token|client_secret|use_(azure_cli|emulator)|skip_signature")
_IDENTITY = re.compile(r"credential_type|(msi|identity)_endpoint|object_id|msi_resource_id")


@dataclass(frozen=True)
class _Identity:
    """A credential provider that asks azure-identity. Any thread may call it."""

    provider: forks.PerProcess[Any] = field(compare=False, repr=False)

    def __call__(self) -> Any:
        return self.provider.get()()


def _default_provider() -> Any:
    from obstore.auth.azure import AzureCredentialProvider

    return AzureCredentialProvider()


def _plain(name: str) -> str:
    return re.sub("^azure_(storage_)?", "", name.lower())


def complete(config: dict[str, Any], provider: Any, host: str) -> tuple[dict[str, Any], Any]:
    """obstore's configuration and credential provider. `host` is that of an abfss:// address, or empty."""
    config = {"skip_signature" if name == "anon" else name: value for name, value in config.items()}
    if host:
        config = {name: value for name, value in config.items() if _plain(name) != "account_name"}
        config["account_name"] = host.partition(".")[0]
    given = {_plain(name): value for name, value in config.items()}
    known = {_plain(name): value for name, value in os.environ.items() if name.startswith("AZURE_")} | given
    # This one is azure-identity's own.
    known.pop("token_credentials", None)
    has_credentials = provider or any(map(_CREDENTIAL.search, known))

    defaults = _from_connection_string(known.get("connection_string") or "")
    is_other_account = "account_name" in known and known["account_name"] != defaults.get("account_name")
    if not config.pop("connection_string", None) and (has_credentials or is_other_account):
        defaults = {}
    # An account of Data Lake Storage answers the calls for blobs under this name.
    if "." in host and "endpoint" not in known:
        defaults.setdefault("endpoint", f"https://{host.replace('.dfs.', '.blob.', 1)}")
    config |= {name: value for name, value in defaults.items() if name not in given}

    is_settled = has_credentials or "client_id" in given or any(map(_IDENTITY.search, known))
    if (
        not (is_settled or any(map(_CREDENTIAL.search, defaults)))
        and find_spec("azure")
        and find_spec("azure.identity")
    ):
        provider = _Identity(forks.PerProcess(_default_provider))
    return config, provider


def _from_connection_string(text: str) -> dict[str, str]:
    fields = dict(item.strip().partition("=")[::2] for item in text.split(";"))
    if {"AccountName", "EndpointSuffix"} <= fields.keys():
        fields.setdefault("BlobEndpoint", f"https://{fields['AccountName']}.blob.{fields['EndpointSuffix']}")
    return {option: fields[name] for name, option in _CONNECTION.items() if name in fields}
