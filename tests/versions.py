"""What older versions of torch lack."""

import pytest
import torch

# In older versions, only the legacy server of a `TCPStore` takes a socket that listens on loopback alone.
LIBUV = torch.__version__ >= "2.8"


def needs_torch(version, feature):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"{feature} needs torch {version}")


def skip_if_torch_lacks(failure):
    """For a case on ranks, in which torch 2.6 has failed in a way of its own."""
    lacking = {
        "'Stream' object has no attribute 'record_event'": "Training with FSDP2 on a CPU",
        "FSDP+TP sharding does not support uneven sharding": "Uneven FSDP2 over tensor parallelism",
    }
    for message, feature in lacking.items():
        if torch.__version__ < "2.7" and message in failure:
            pytest.skip(f"{feature} needs a newer torch than 2.6")
