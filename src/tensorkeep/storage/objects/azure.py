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
# Names with which obstore has credentials of its own, or is told where to get them.
_CREDENTIAL = re.compile(
    r"(account|access|master|sas)_key|token|client_secret|use_(azure_cli|emulator)|skip_signature|credential_type"
    r"|(msi|identity)_endpoint|object_id|msi_resource_id",
    re.I,
)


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
    # AZURE_TOKEN_CREDENTIALS is azure-identity's own.
    variables = [name for name in os.environ if name.startswith("AZURE_") and name != "AZURE_TOKEN_CREDENTIALS"]
    has_credentials = provider or any(map(_CREDENTIAL.search, [*config, *variables]))
    text = config.pop("connection_string", None if has_credentials else os.getenv("AZURE_STORAGE_CONNECTION_STRING"))
    fields = dict(item.strip().partition("=")[::2] for item in (text or "").split(";"))
    defaults = {option: fields[name] for name, option in _CONNECTION.items() if name in fields}
    if host:
        config = {name: value for name, value in config.items() if _plain(name) != "account_name"}
        config["account_name"] = host.partition(".")[0]
        # An account of Data Lake Storage answers the calls for blobs under this name.
        if "." in host and "endpoint" not in map(_plain, variables):
            defaults.setdefault("endpoint", f"https://{host.replace('.dfs.', '.blob.', 1)}")
    given = set(map(_plain, config))
    config |= {name: value for name, value in defaults.items() if name not in given}
    if not (has_credentials or text or "client_id" in given) and find_spec("azure") and find_spec("azure.identity"):
        provider = _Identity(forks.PerProcess(_default_provider))
    return config, provider
