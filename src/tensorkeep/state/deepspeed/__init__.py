"""DeepSpeed's engines, known without importing it."""

from tensorkeep.state.deepspeed.engine import Engine, check_whole, has_masters, is_engine

__all__ = ["Engine", "check_whole", "has_masters", "is_engine"]
