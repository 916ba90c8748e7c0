import logging
from contextlib import contextmanager

import pytest

import tensorkeep as tk


class Boom(Exception):
    pass


@contextmanager
def logged():
    """Yields the lines about rescues."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: record.msg.startswith(("Rescued", "No rescue")) and lines.append(record.getMessage())
    logging.getLogger("tensorkeep").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("tensorkeep").removeHandler(handler)


@contextmanager
def failing(root, state, **options):
    """A run whose block ends in an error. Yields its `Checkpointer`, whose `lines` are then what has been logged."""
    with logged() as lines, pytest.raises(Boom), tk.Checkpointer(root, state, rescue=True, **options) as ckpt:
        ckpt.lines = lines
        yield ckpt
        raise Boom
