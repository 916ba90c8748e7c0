from tensorkeep.state.kinds.deepspeed.engine import Engine, is_engine

__all__ = ["Engine", "is_engine"]
