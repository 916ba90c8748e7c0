"""A run in a bucket: a successor beside a slow job, the requests of a save, and pruning beside training."""

import itertools

import obstore
import pytest

import tensorkeep as tk
from tests.minio import key_of
from tests.roots import fill, resumed, steps, weights

DELETION = r"^(POST .*\?delete|DELETE )"


def test_whichever_request_of_a_job_is_slow_its_successors_checkpoint_or_a_newer_one_loads(s3_root, proxy):
    for position in itertools.count():
        root = fill(f"{s3_root}/{position}", [0])
        with tk.Checkpointer(root, weights(1), keep=1, start_over=True, storage_options=proxy.options) as slow:
            slow.save(0).result()
            proxy.unstall.clear()
            rule, count = proxy.spoil("", "stall", times=1, after=position), len(proxy.requests)
            future = slow.save(1)
            while not (rule.hits or future.done()):
                proxy.unstall.wait(0.01)
            if not rule.hits:
                break
            with tk.Checkpointer(root, state := weights(), keep=1) as successor:
                successor.restore()
                state["w"].data.fill_(2)
                errors = [successor.save(2).exception()]
                proxy.unstall.set()
                errors.append(future.exception())
                successor._session.tracker.dismiss_failures()
            slow._session.tracker.dismiss_failures()
        assert all(error is None or "Another writer" in str(error) for error in errors)
        assert errors[0] is None and resumed(root) == 2, proxy.requests[count + position].line
    assert position > 10


@pytest.mark.parametrize("keep", [2, None])
def test_the_requests_of_a_save_do_not_grow_though_pruned_folders_keep_the_users_files(s3_root, proxy, minio, keep):
    counts = []
    with tk.Checkpointer(s3_root, weights(), keep=keep, storage_options=proxy.options) as ckpt:
        for step in range(14):
            before = len(proxy.requests)
            ckpt.save(step).result()
            counts.append(len(proxy.requests) - before)
            obstore.put(minio.client(), f"{key_of(s3_root)}/checkpoint_{step}/eval.json", b"{}")
    assert len(set(counts[5:])) == 1 and counts[-1] <= 45


def test_the_next_save_returns_while_the_one_before_is_still_pruning(s3_root, proxy):
    with tk.Checkpointer(s3_root, state := weights(1), keep=1, storage_options=proxy.options) as ckpt:
        ckpt.save(1).result()
        # The first deletion is that of the save's own draft.
        rule = proxy.spoil(DELETION, "stall", times=1, after=1)
        second = ckpt.save(2)
        state["w"].data.fill_(3)
        third = ckpt.save(3)
        while not rule.hits:
            proxy.unstall.wait(0.01)
        assert not second.done() and not third.done() and steps(s3_root) == [1, 2]
        proxy.unstall.set()
    assert steps(s3_root) == [3] and resumed(s3_root) == 3
