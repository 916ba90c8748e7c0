"""Stores in S3, Google Cloud Storage and Azure. Importing this package needs no extra."""

import re
from collections.abc import Mapping
from typing import Any

from tensorkeep.errors import require_extra
from tensorkeep.storage.store import Committable

# Each scheme, and the one that it is another spelling of.
SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "az": "az", "azure": "az", "abfs": "az", "abfss": "az"}


def connect(scheme: str, address: str, options: Mapping[str, Any]) -> Committable:
    """The store at `scheme://address`, taken literally as the providers' own tools do. Sends nothing."""
    name, *folders = address.split("/")
    host = ""
    if scheme.startswith("abfs") and (found := re.fullmatch(r"([\w-]+)@([\w.-]+)", name, re.ASCII)):
        name, host = found.groups()
    # This message quotes no part of the address, since it may hold a secret.
    if not re.fullmatch(r"[\w.-]+", name, re.ASCII) or re.search(r"\?.*=", address):
        raise ValueError(
            f"The address must look like {scheme}://bucket/folder, with no user, password, port or query. "
            "Give credentials and the endpoint in the environment or in storage_options."
        )
    if {".", ".."} & set(folders) or re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", address):
        raise ValueError(
            f"{f'{scheme}://{address}'!r} has a '.' or '..' part or a character that is not text, "
            "which an object's name cannot. Spell the folder out."
        )
    require_extra("cloud", f"An address with {scheme}://")
    from tensorkeep.storage.objects.bucket import Bucket
    from tensorkeep.storage.objects.store import ObjectStore

    return ObjectStore(Bucket(SCHEMES[scheme], name, options, host), "/".join(filter(None, folders)))
