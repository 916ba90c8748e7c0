"""Megatron-Core's classes of module, by name."""

MODULE = "megatron.core.transformer.module.MegatronModule"
# Each holds its module as `module`, and leaves that name out of its `state_dict()`.
WRAPPERS = (
    "megatron.core.transformer.module.Float16Module",
    "megatron.core.distributed.data_parallel_base._BaseDataParallel",
)
