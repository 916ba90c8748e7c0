from tensorkeep.run.mirror.root import MirrorRoot  # noqa
