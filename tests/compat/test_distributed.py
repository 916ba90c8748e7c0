import socket
from concurrent.futures import ThreadPoolExecutor, wait

import torch.distributed as dist

from tensorkeep.compat import distributed
from tests.children import in_child
from tests.versions import LIBUV


def test_the_default_group_gives_its_store():
    def work():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        distributed.default_store().set("key", "value")
        return distributed.reconnect(distributed.default_store()).get("key")

    assert in_child(work) == b"value"


def test_connections_share_keys_only_with_those_of_the_same_prefix():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    server = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach(), use_libuv=LIBUV)
    first = distributed.reconnect(dist.PrefixStore("job", server))
    second = distributed.reconnect(dist.PrefixStore("job", dist.TCPStore("127.0.0.1", port)))
    stranger = distributed.reconnect(dist.PrefixStore("other job", server))

    with ThreadPoolExecutor() as pool:
        # On one connection, the wait could hold up the request that ends it.
        waiting = pool.submit(distributed.reconnect(first).get, "key")
        assert not wait([waiting], timeout=0.1).done
        first.set("key", "value")
        assert waiting.result() == second.get("key") == b"value"
    assert not stranger.check(["key"])
