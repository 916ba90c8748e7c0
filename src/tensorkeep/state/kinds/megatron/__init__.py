"""Megatron-Core: its modules, and what their `sharded_state_dict()` gives."""

from tensorkeep.state.kinds.megatron.items import ItemKind, ShardedStateDictKind
from tensorkeep.state.kinds.megatron.module import MegatronModuleKind

__all__ = ["ItemKind", "MegatronModuleKind", "ShardedStateDictKind"]
