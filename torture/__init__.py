"""The fault campaign: tensorkeep and its peers under the same faults, with real processes and real files."""
