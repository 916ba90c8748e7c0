import pytest

from tensorkeep.session.schemes import place_at
from tests.azurite import az_root, azurite  # noqa: F401
from tests.minio import minio, s3_root  # noqa: F401
from tests.mounts import rclone_mount, rclone_point, s3fs_mounts, s3fs_points  # noqa: F401
from tests.storage.proxy import proxied


@pytest.fixture
def proxy(minio):  # noqa: F811
    with proxied(minio) as proxy:
        yield proxy


@pytest.fixture
def remote(proxy):
    """An empty S3 store behind the proxy."""
    return place_at(proxy.upstream.new_root(), proxy.options).store
