from tensorkeep.peers.replicas.cluster import Cluster as Ring

__all__ = ["Ring"]
