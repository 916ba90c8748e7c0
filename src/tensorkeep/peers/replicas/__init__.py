"""A root on each node's own disk, made safe by copies on other nodes.

The first rank of each node has a helper process, which serves the node's folder and fetches its copies.
The pipelines see two stores: `NodeStore` for every rank's own files, and `ClusterStore` for the leader's
changes to the root.
"""
