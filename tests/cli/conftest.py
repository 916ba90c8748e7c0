from tests.cli.test_commands import run  # noqa: F401
from tests.minio import minio, s3_root  # noqa: F401
from tests.peers.conftest import serve  # noqa: F401
