"""A process group that forms again after each of torchrun's restarts, on any number of nodes. This is plain torch.

torchrun's store outlives a restart, with the addresses of the ranks that died, so each start needs keys of its own.
TORCHELASTIC_RESTART_COUNT cannot name them, since each node counts for itself.
"""

import time

import torch.distributed as dist


def init_process_group(backend, **options):
    store, rank, size = next(dist.rendezvous("env://"))
    if rank == 0:
        start = store.add("starts", 1)
        while store.add(f"start-{start}/joined", 0) < size - 1:
            store.set(f"tick-{store.add('ticks', 1)}", str(start))
            time.sleep(0.1)
    else:
        # Only a living rank 0 can write the next tick.
        start = int(store.get(f"tick-{store.add('ticks', 0) + 1}"))
        store.add(f"start-{start}/joined", 1)
    store = dist.PrefixStore(f"start-{start}", store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, **options)
