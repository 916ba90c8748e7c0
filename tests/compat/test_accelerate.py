import accelerate
import pytest
import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, prepare_data_loader
from torch.utils.data import DataLoader

from tensorkeep.compat.accelerate import drops_last, extend_loader, registered
from tests.integrations.accelerate.conftest import fresh_accelerate  # noqa: F401


def test_an_accelerator_lists_what_was_prepared_and_registered():
    accelerator, model, extra = accelerate.Accelerator(cpu=True), torch.nn.Linear(1, 1), torch.nn.Identity()
    optimizer = torch.optim.SGD(model.parameters())
    prepared = accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1), DataLoader([0]))
    accelerator.register_for_checkpointing(extra)
    accelerator.register_save_state_pre_hook(min)
    accelerator.register_load_state_pre_hook(max)
    assert registered(accelerator) == tuple([item] for item in (*prepared, extra, min, max))


@pytest.mark.parametrize("dispatch", [False, True])
@pytest.mark.parametrize("drop", [False, True])
def test_a_prepared_loader_tells_whether_it_drops_the_last_step(dispatch, drop):
    loader = prepare_data_loader(DataLoader([0], drop_last=drop), dispatch_batches=dispatch, put_on_device=True)
    assert drops_last(loader) is drop


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("kind", [DataLoaderShard, DataLoaderDispatcher])
@pytest.mark.parametrize("reads", [False, True])
def test_one_loader_is_extended_and_reads_torchdatas_state_only_if_asked(kind, reads):
    class Mixin:
        is_extended = True

    loader = kind([0, 1], use_stateful_dataloader=True)
    before = loader.state_dict()
    extend_loader(loader, Mixin, lambda _: reads)
    assert len(list(loader)) == 2
    assert (loader.state_dict() is not before) == reads
    assert loader.is_extended and not hasattr(kind, "is_extended")
    assert isinstance(loader, kind) and isinstance(loader, DataLoader) and type(loader).__name__ == kind.__name__
