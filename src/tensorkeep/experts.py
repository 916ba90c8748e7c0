"""Named modules that train independently, each with its own history of checkpoints."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from tensorkeep.compat.pytree import tree_leaves
from tensorkeep.engine.write.save import SaveOptions
from tensorkeep.errors import CheckpointError
from tensorkeep.format import manifest
from tensorkeep.format.manifest import Label
from tensorkeep.ranks.group import Ranks
from tensorkeep.run import folder, history
from tensorkeep.run.keep import Keep, policies, positive
from tensorkeep.runtime import log
from tensorkeep.runtime.forks import PerProcess
from tensorkeep.session.destinations import Folder, RootForOneSave
from tensorkeep.session.schemes import place_at
from tensorkeep.session.session import Session
from tensorkeep.storage.local import LocalStore
from tensorkeep.storage.place import Location
from tensorkeep.storage.store import Readable

__all__ = ["BatchTensorDescriptor", "ExpertBackend", "load_weights", "store_experts"]

_LINK = "checkpoint_last"
# Threads of one process take turns, where another process would be refused as a second writer.
_storing = PerProcess(threading.Lock)


@dataclass(frozen=True, init=False)
class BatchTensorDescriptor:
    """Describes one sample of a batch.

    Args:
        *size: Its size without the batch dimension, as numbers or as one sequence.
        dtype: Its dtype. By default torch's default.

    Raises:
        ValueError: The size is not whole numbers, or the dtype is not torch's.

    Examples:
        >>> BatchTensorDescriptor(3, 32, 32, dtype=torch.float16)
    """

    size: tuple[int, ...]
    dtype: torch.dtype

    def __init__(self, *size: int | Sequence[int], dtype: torch.dtype | None = None) -> None:
        lengths: Sequence[Any] = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
        if not all(isinstance(length, Integral) and int(length) >= 0 for length in lengths):
            raise ValueError(f"The size of a sample is whole numbers, such as (3, 32, 32), not {size!r}")
        if not isinstance(dtype, torch.dtype | None):
            raise ValueError(f"The dtype of a sample is one of torch's, such as torch.float32, not {dtype!r}")
        object.__setattr__(self, "size", tuple(map(int, lengths)))
        object.__setattr__(self, "dtype", dtype or torch.get_default_dtype())


Schema = BatchTensorDescriptor | Sequence[BatchTensorDescriptor]


def _schema(schema: Schema, name: str) -> tuple[BatchTensorDescriptor, ...]:
    items = tuple(schema) if isinstance(schema, Sequence) else (schema,)
    if not items or not all(isinstance(item, BatchTensorDescriptor) for item in items):
        raise ValueError(f"{name} is one BatchTensorDescriptor or a sequence of them, not {schema!r}")
    return items


class ExpertBackend:
    """A module with its optimizer, which trains on the batches that it is sent.

    Calls from several threads take turns. A batch that does not fit the schema is refused, and changes nothing.
    The attribute `update_count` counts the calls of `backward`.

    Args:
        name: The expert's name, for messages.
        expert: The module.
        opt: Its optimizer.
        args_schema: A `BatchTensorDescriptor`, or a sequence with one for each input.
        outputs_schema: The same for the outputs. By default the module is run once on zeros, in evaluation mode, to
            find it.
        max_batch_size: The most samples in one call.
        scheduler: A learning-rate scheduler, which steps after the optimizer and is stored with it. A
            `ReduceLROnPlateau` is stored too, but you must step it yourself.

    Raises:
        ValueError: A schema or `max_batch_size` is not understood.

    Examples:
        >>> backend = ExpertBackend("ffn.0", ffn, optim, args_schema=BatchTensorDescriptor(512), max_batch_size=64)
    """

    def __init__(
        self,
        name: str,
        expert: nn.Module,
        opt: torch.optim.Optimizer,
        *,
        args_schema: Schema,
        outputs_schema: Schema | None = None,
        max_batch_size: int,
        scheduler: Any = None,
    ) -> None:
        self.name, self.expert, self.opt, self.scheduler = name, expert, opt, scheduler
        self.max_batch_size = positive(max_batch_size, "max_batch_size")
        self.args_schema = _schema(args_schema, "args_schema")
        self.outputs_schema = _schema(self._probe() if outputs_schema is None else outputs_schema, "outputs_schema")
        self.update_count = 0
        self._lock = threading.RLock()

    def _probe(self) -> list[BatchTensorDescriptor]:
        """The outputs for a batch of zeros, in evaluation mode so that no statistics move."""
        modes = {part: part.training for part in self.expert.modules()}
        device = next(self.expert.parameters(), torch.empty(0)).device
        zeros = [torch.zeros(2, *arg.size, dtype=arg.dtype, device=device) for arg in self.args_schema]
        try:
            self.expert.eval()
            with torch.no_grad():
                return [BatchTensorDescriptor(out.shape[1:], dtype=out.dtype) for out in self._run(zeros)]
        finally:
            for part, training in modes.items():
                part.training = training

    def _run(self, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        # Copies, since an expert may work in place.
        outputs = self.expert(*(tensor.clone() for tensor in inputs))
        return tuple(leaf for leaf in tree_leaves(outputs) if leaf is not None)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Run the expert, without gradients.

        Args:
            *inputs: One batch for each item of `args_schema`.

        Returns:
            A tuple of the outputs. Nested tuples, lists and dicts are flattened, and `None` is left out.

        Raises:
            ValueError: The inputs do not fit the schema, or the batch is too large.

        Examples:
            >>> (output,) = backend.forward(batch)
        """
        self._check(inputs, self.args_schema)
        with self._lock, torch.no_grad():
            return self._run(inputs)

    def backward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Train on one batch: run the expert again, step the optimizer and the scheduler, and count the update.

        Args:
            *tensors: The inputs, and then the gradients of the outputs.

        Returns:
            A tuple of the inputs' gradients. An integer input gets zeros.

        Raises:
            ValueError: The tensors do not fit the schemas, or the batch is too large.

        Examples:
            >>> (input_grad,) = backend.backward(batch, output_grad)
        """
        self._check(tensors, self.args_schema + self.outputs_schema)
        count = len(self.args_schema)
        # `enable_grad` alone does not lift inference mode, and tensors that were made in it take no gradient.
        with self._lock, torch.inference_mode(False), torch.enable_grad():
            inputs = [
                t.detach().clone().requires_grad_(t.is_floating_point() or t.is_complex()) for t in tensors[:count]
            ]
            self.opt.zero_grad()
            outputs = self._run(inputs)
            pairs = [(out, grad) for out, grad in zip(outputs, tensors[count:], strict=True) if out.requires_grad]
            torch.autograd.backward([out for out, _ in pairs], [grad for _, grad in pairs])
            self.opt.step()
            self.opt.zero_grad()
            # That one steps on a metric, which only the caller has.
            if self.scheduler is not None and not isinstance(self.scheduler, ReduceLROnPlateau):
                self.scheduler.step()
            self.update_count += 1
        return tuple(torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in inputs)

    def _check(self, tensors: Sequence[Any], schema: Sequence[BatchTensorDescriptor]) -> None:
        if len(tensors) != len(schema):
            raise ValueError(f"The expert {self.name!r} takes {len(schema)} tensors in this call, not {len(tensors)}.")
        for position, (tensor, sample) in enumerate(zip(tensors, schema, strict=True)):
            is_batch = isinstance(tensor, torch.Tensor) and tensor.dim() > 0
            if not is_batch or (tensor.shape[1:], tensor.dtype) != (sample.size, sample.dtype):
                got = f"{tensor.dtype} {list(tensor.shape)}" if isinstance(tensor, torch.Tensor) else type(tensor)
                raise ValueError(
                    f"Tensor {position} for the expert {self.name!r} must be a batch of {sample.dtype} "
                    f"{list(sample.size)}, not {got}."
                )
        sizes = sorted({len(tensor) for tensor in tensors})
        if len(sizes) > 1 or not 1 <= sizes[0] <= self.max_batch_size:
            raise ValueError(
                f"The expert {self.name!r} takes tensors of one batch size from 1 to max_batch_size="
                f"{self.max_batch_size}, not {log.some(sizes)}."
            )


@contextmanager
def _locked(backend: ExpertBackend) -> Iterator[dict[str, Any]]:
    """The expert's state, which no other thread trains meanwhile."""
    with backend._lock:  # noqa: SLF001 - this module's own class
        state = {"model": backend.expert, "optimizer": backend.opt, "update_count": backend.update_count}
        yield state if backend.scheduler is None else state | {"scheduler": backend.scheduler}


def _roots(experts: Mapping[str, ExpertBackend], directory: Location) -> list[tuple[str, ExpertBackend, Readable]]:
    if not isinstance(experts, Mapping) or not all(isinstance(item, ExpertBackend) for item in experts.values()):
        raise TypeError("experts is a dict of ExpertBackend objects by name.")
    for name in experts:
        is_name = isinstance(name, str) and name not in ("", ".", "..") and not os.path.splitdrive(name)[0]
        if not is_name or {"/", "\\", "\0"} & set(name):
            raise ValueError(f"The expert name {name!r} cannot be the name of a folder in the directory.")
    store = place_at(directory).store
    return [(name, backend, store.child(name)) for name, backend in experts.items()]


def _drop_copied_link(root: Readable) -> None:
    """`scp -r` and `copytree` turn the link into a copy of a checkpoint, which would go stale under that name."""
    if isinstance(root, LocalStore) and not os.path.islink(root.path / _LINK):
        with suppress(CheckpointError):
            copied = history.read_manifest(root.child(_LINK))
            if any(record.manifest.attempt == copied.attempt for record in history.scan(root).records):
                folder.delete(root.child(_LINK))


def _link_newest(root: Readable) -> None:
    """For people and other tools. Loading goes by the manifests."""
    if isinstance(root, LocalStore):
        draft = root.path / f"{_LINK}.new"
        try:
            draft.unlink(missing_ok=True)
            # The save has just taken the next step, so no manifest has to be read.
            saved = (path.parent.name for path in root.path.glob(f"*/{manifest.NAME}"))
            draft.symlink_to(history.folder_name(history.step_after(saved) - 1), target_is_directory=True)
            draft.replace(root.path / _LINK)
            root.sync()
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            log.logger.warning("Could not point %s at the newest checkpoint: %s", root.path / _LINK, error)


def _session() -> Session:
    return Session(SaveOptions("none"), partial(Ranks, "self"))


def store_experts(experts: Mapping[str, ExpertBackend], directory: Location, keep: Keep = None) -> None:
    """Add one checkpoint of each expert, and return when all are durable.

    Other threads may go on training the experts. Each expert waits only for its snapshot, and not for the disk.

    `directory/<name>` is an ordinary root, with `checkpoint_0`, `checkpoint_1` and so on. On a local disk it also has
    a link, `checkpoint_last`, on which loading does not depend. If a copy has turned that link into a folder, the next
    store makes it a link again.

    Args:
        experts: The experts by name. Each name must be that of one folder: not `.` or `..`, and with no slash or
            backslash.
        directory: The folder or URL in which each name has a root.
        keep: Which of each expert's checkpoints stay, as for `tk.Checkpointer`.

    Raises:
        ValueError: A name cannot be that of a folder. Nothing has been written.
        StorageError: The store refused or failed.

    Examples:
        >>> store_experts({"ffn.0": backend}, "experts", keep=3)
    """
    roots, rules, session = _roots(experts, directory), policies(keep), _session()
    with _storing.get():
        for _, backend, root in roots:
            _drop_copied_link(root)
            # The expert waits for the snapshot, not for the disk.
            with _locked(backend) as state:
                destination = RootForOneSave(place_at(root.location), rules, partial(_link_newest, root))
                session.save(state, destination, Label)
            session.wait()


def load_weights(experts: Mapping[str, ExpertBackend], directory: Location) -> None:
    """Restore each expert's newest good checkpoint. One that has none is left as it is, with a warning.

    The weights, the optimizer, the scheduler and `update_count` are restored.

    Args:
        experts: The experts by name.
        directory: What `store_experts` was given.

    Raises:
        MismatchError: A checkpoint does not fit its expert.
        CorruptError: All of an expert's checkpoints are damaged.

    Examples:
        >>> load_weights({"ffn.0": backend}, "experts")
    """
    for name, backend, root in _roots(experts, directory):
        with _locked(backend) as state:
            if _session().restore(state, partial(Folder, place_at(root.location))):
                backend.update_count = state["update_count"]
            else:
                log.warn(f"{root.location} has no checkpoint, so the expert {name!r} is left as it is.")
