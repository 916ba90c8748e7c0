import multiprocessing
import signal
import sys
import time
from multiprocessing import forkserver

import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from tensorkeep.compat import loaders

needs_fork = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")


def test_a_loader_makes_its_iterator_in_get_iterator():
    class Own(DataLoader):
        def _get_iterator(self):
            return iter("own")

    assert list(Own([0])) == list("own")
    assert (loaders.has_torchs_iterator(DataLoader), loaders.has_torchs_iterator(Own)) == (True, False)


def test_torch_tells_whether_it_is_profiling():
    with torch.autograd.profiler.profile():
        assert loaders.is_profiling()
    assert not loaders.is_profiling()


def test_a_wrapped_error_is_raised_again_with_its_type_and_worker():
    try:
        raise ValueError("bad sample")
    except ValueError:
        wrapped = loaders.wrap_error(3)
    with pytest.raises(ValueError, match=r"(?s)worker process 3.*bad sample"):
        loaders.raise_if_error(wrapped)
    assert loaders.raise_if_error("batch") == "batch"


@needs_fork
def test_the_dataset_in_a_workers_info_can_be_replaced():
    loader = DataLoader(
        [0],
        num_workers=1,
        multiprocessing_context="fork",
        worker_init_fn=lambda _: loaders.set_worker_dataset("other"),
        collate_fn=lambda _: get_worker_info().dataset,
    )
    assert list(loader) == ["other"]


@needs_fork
def test_terminate_goes_through_the_handle_of_a_process():
    process = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,), daemon=True)
    process.start()
    loaders.kill_on_terminate(process)
    process.terminate()
    process.join()
    assert process.exitcode == -signal.SIGKILL


@needs_fork
def test_multiprocessing_asks_the_fork_server_that_stands_in_and_then_its_own_again():
    class Refusing(forkserver.ForkServer):
        def set_forkserver_preload(self, names):
            self.preloads = names

        def connect_to_new_process(self, descriptors):
            raise ConnectionError("the stand-in was asked")

    server, own = Refusing(), forkserver.connect_to_new_process
    with loaders.using_fork_server(server), pytest.raises(ConnectionError, match="stand-in"):
        multiprocessing.get_context("forkserver").Process(target=int).start()
    assert isinstance(server.preloads, list)
    assert forkserver.connect_to_new_process is own
