"""The agreement of a save and the flags of `maybe_save`, against a real TCPStore, with thousands of light clients.

A light client is a thread that runs the real plan, job and pacer on ten small tensors, one of which differs by rank,
and writes no file. All clients share this machine's cores, so the wall time is mostly theirs. On a cluster they work
side by side, and what remains in turn is the time of the store and of the leader. For the same reason the
pacer's clock is simulated: it moves by 0.1 s at each call of `maybe_save`.
"""

import multiprocessing
import os
import resource
import statistics
import sys
import threading
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch

from benchmarks.harness import options, ranks, report
from benchmarks.harness.report import Target
from tensorkeep.engine.write.agree import Agreement
from tensorkeep.engine.write.job import Job, Staged
from tensorkeep.format import boxes, manifest, values
from tensorkeep.format.index import Index
from tensorkeep.format.manifest import Manifest
from tensorkeep.ranks.liveness import Watch
from tensorkeep.session import pacing
from tensorkeep.session.schedule import cadence
from tensorkeep.state.leaves import Leaf, Motion, Role

_PER_PROCESS = 100
_STEP = 0.1


def _nothing(*_):
    return None


def _commit(finished):
    manifest.encode(finished)
    return finished


_STORE = SimpleNamespace(put=_nothing, sync=_nothing, delete=_nothing)
_TARGET = SimpleNamespace(begin=lambda _: (), previous=_nothing, prepare=_nothing, commit=_commit, end=_nothing)
_LAYOUTS = SimpleNamespace(conclude=lambda index, *_: index)
_TRANSFER = SimpleNamespace(
    names=[], shared_files=tuple, has_nan=False, copy_eager=_nothing, finish=lambda: ([], []), close=_nothing
)


class LightClient:
    def __init__(self, group):
        self.ranks, self._agreement, self._step = group, Agreement(), 0
        self._weight, self._buffer = torch.zeros(4), torch.zeros(4)
        self._leaves = [self._leaf(f"model/{n}", self._weight, Role.REPLICATED) for n in range(9)]
        self._leaves.append(self._leaf("model/mean", self._buffer, Role.COMPARED))

    @staticmethod
    def _leaf(name, tensor, role):
        shards, is_parameter = [(boxes.whole((4,)), tensor)], role is Role.REPLICATED
        return Leaf(name, tensor.dtype, (4,), shards, role, None, is_parameter, False, Motion.TRAINED)

    def save(self):
        self._step += 1
        self._weight.fill_(self._step)
        self._buffer.fill_(self._step + self.ranks.rank)
        job = Job(self.ranks, None, _TARGET)

        def begin(_):
            job.begin(None)
            return Manifest(attempt=manifest.new_attempt(), sequence=1, created=0, step=1, tag=None, metrics={})

        draft, _ = self._agreement.plan(job.exchange, self._leaves, [self._step, None], begin, Manifest)
        tree = {leaf.name: values.Ref(leaf.name) for leaf in self._leaves} | {"position": self._step + self.ranks.rank}
        index = Index([], [], values.encode(tree, None))
        staged = Staged("", _STORE, draft, index, _LAYOUTS, _TRANSFER, [], {""}, 1, self._agreement.settle)
        job.take_snapshot(staged)
        committed = job.write(staged)
        job.end(None)
        assert committed.per_rank == ["position"]


class Node:
    """The clients of one process."""

    def __init__(self, port, own, size):
        shared, members = ranks.client(port), tuple(range(size))
        self._stores = [ranks.Counted(shared) for _ in own]
        self._clients = [LightClient(ranks.join(*pair, members)) for pair in zip(self._stores, own, strict=True)]
        self._pacers, self._step = [], 0

    def measure(self, name, *arguments):
        """Each rank's requests, and the processor time of them all."""
        for store in self._stores:
            store.requests.clear()
        start = time.process_time()
        # Off the main thread, a pacer leaves the signal handlers alone.
        ranks.each(lambda _: getattr(self, name)(*arguments), [0])
        return [len(store.requests) for store in self._stores], time.process_time() - start

    def save(self, delay):
        def save(client):
            time.sleep(delay * (client.ranks.rank == client.ranks.size - 1))
            client.save()

        ranks.each(save, self._clients)

    def idle(self, calls):
        pacing.time = SimpleNamespace(monotonic=lambda: self._step * _STEP)
        self._pacers = self._pacers or [
            pacing.Pacer(cadence("1h"), client.ranks, lambda: (None, False)) for client in self._clients
        ]
        for _ in range(calls):
            self._step += 1
            assert not any(pacer.poll(self._step).is_due for pacer in self._pacers)
        for pacer in self._pacers:
            pacer._exchange.result()


def _run_node(pipe, port, own, size):
    torch.set_num_threads(1)
    threading.stack_size(1 << 19)
    # The watch over the next rank would take a thread, and makes no request.
    Watch._start = lambda *_, **__: None
    warnings.filterwarnings("ignore", "Still waiting")
    pipe.recv()
    node = Node(port, own, size)
    while True:
        pipe.send(node.measure(*pipe.recv()))


def measure(size, rounds, delay):
    """This process has the store and nothing else, and the leader has one to itself."""
    context, listener = multiprocessing.get_context("fork"), ranks.listen()
    shares = [range(1), *(range(at, min(at + _PER_PROCESS, size)) for at in range(1, size, _PER_PROCESS))]
    pipes, nodes = [], []
    for own in shares:
        ours, theirs = context.Pipe()
        nodes.append(context.Process(target=_run_node, args=(theirs, listener.getsockname()[1], own, size)))
        nodes[-1].start()
        pipes.append(ours)
        theirs.close()
    server = ranks.serve(listener)

    def do(*command):
        start, used = time.perf_counter(), time.process_time()
        for pipe in pipes:
            pipe.send(command)
        (leader, leading), *others = [pipe.recv() for pipe in pipes]
        requests = leader + [count for counts, _ in others for count in counts]
        wall, store = time.perf_counter() - start, time.process_time() - used
        return SimpleNamespace(requests=requests, wall=wall, store=store, leader=leading)

    try:
        for pipe in pipes:
            pipe.send("the store is there")
        first = do("save", 0)
        later, late = [do("save", 0) for _ in range(rounds)], do("save", delay)
        # Two exchanges, once the stride has grown to what it will be.
        calls = 2 * int(max(size / pacing._FULL_RATE_RANKS, 1) * pacing._PERIOD / _STEP)
        do("idle", calls // 2 + 3)
        idle = do("idle", calls)
        idle.wall = calls * _STEP
        return first, later, late, idle
    finally:
        for node in nodes:
            node.kill()
            node.join()
        del server


def main(argv):
    parser = options.parser(__doc__, rounds=1)
    parser.add_argument("--ranks", type=options.positive, nargs="+", default=[100, 1_000, 3_000])
    parser.add_argument("--late", type=float, default=35, help="seconds by which one rank is late (default: 35)")
    args = parser.parse_args(argv)
    sizes, delay = ([20], 0.5) if args.tiny else (args.ranks, args.late)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    report.heading(f"rendezvous: a real TCPStore and light clients, medians of {args.rounds}")
    report.note(f"load before the run: {os.getloadavg()[0]:.1f}")
    columns, found = [], {}
    for size in sizes:
        # A client has up to three threads.
        if size + 200 > most_files or 3 * size + 2_000 > int(Path("/proc/sys/kernel/pid_max").read_text()):
            report.note(f"{size:,} ranks are left out: this machine allows too few open files or threads.")
            continue
        first, later, late, idle = measure(size, args.rounds, delay)
        wall, store, leader = (
            statistics.median(getattr(s, name) for s in later) for name in ("wall", "store", "leader")
        )
        most = max(max(save.requests[1:]) for save in [*later, late])
        found = {
            "size": size,
            "requests": max(statistics.mean(late.requests), found.get("requests", 0)),
            "turn": store + leader,
        }
        found["busy"] = idle.store / idle.wall
        columns.append(
            {
                "": f"{size:,} ranks",
                "a rank's requests: first save": f"{statistics.mean(first.requests):.1f}",
                "  later saves": f"{statistics.mean(later[-1].requests):.1f}",
                f"  with one rank {delay:g} s late": f"{statistics.mean(late.requests):.1f}",
                "  the most of any rank but the leader": str(most),
                "  the leader's": str(late.requests[0]),
                "a save: wall time, all clients on these cores": report.seconds(wall),
                "  the store's processor time": report.seconds(store),
                "  the leader's processor time": report.seconds(leader),
                f"idle, steps of {_STEP:g} s: requests a second": f"{sum(idle.requests) / idle.wall:,.0f}",
                "  the store's share of a core": f"{found['busy']:.1%}",
            }
        )
    header, *rows = ([title, *(column[title] for column in columns)] for title in columns[0])
    report.table(header, rows)
    at = f"at {found['size']:,} ranks"
    report.targets(
        [
            Target("requests for each rank in a save", found["requests"], 20, lambda count: f"{count:.1f}"),
            Target(f"the store's and the leader's time {at}", found["turn"], 5, report.seconds),
            Target(f"the store's share of a core while idle {at}", found["busy"], 0.5, lambda share: f"{share:.1%}"),
        ]
    )


if __name__ == "__main__":
    main(sys.argv[1:])
