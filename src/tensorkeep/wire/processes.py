from tensorkeep.wire.event_log import has_died

__all__ = ["has_died"]
