"""The environment of every test: no account of the machine's, and no way to its identity service.

A cloud's client that finds no credentials asks an instance-metadata address for some.
"""

import atexit
import functools
import os
import socket

# A port that this process holds and does not listen on.
_closed = socket.socket()
_closed.bind(("127.0.0.1", 0))
atexit.register(_closed.close)
_HOST = f"127.0.0.1:{_closed.getsockname()[1]}"
NOWHERE = f"http://{_HOST}"

_ISOLATED = {
    # botocore
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT": NOWHERE,
    # azure-identity
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
    "AZURE_POD_IDENTITY_AUTHORITY_HOST": NOWHERE,
    # obstore, which has no switch
    "AWS_METADATA_ENDPOINT": NOWHERE,
    "AZURE_MSI_ENDPOINT": NOWHERE,
    "GCE_METADATA_HOST": _HOST,
    "GCE_METADATA_IP": _HOST,
}


@functools.cache
def isolate():
    """For this process and its children. A second call leaves alone what tests have set since."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "IDENTITY_", "MSI_"))]:
        del os.environ[name]
    os.environ.update(_ISOLATED)
