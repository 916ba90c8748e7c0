"""Marks for tests of what older versions of torch lack."""

import pytest
import torch


def needs_torch(version, feature):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"{feature} needs torch {version}")
