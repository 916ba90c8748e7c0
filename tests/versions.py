"""What older versions of torch lack."""

import pytest
import torch

# In older versions, only the legacy server of a `TCPStore` takes a socket that listens on loopback alone.
LIBUV = torch.__version__ >= "2.8"


def needs_torch(version, feature):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"{feature} needs torch {version}")
