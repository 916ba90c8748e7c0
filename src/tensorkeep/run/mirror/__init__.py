"""A second root, filled in the background."""

from tensorkeep.run.mirror.courier import Courier as Mirror  # noqa
