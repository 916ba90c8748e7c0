"""A root over time: what is newest, what stays, locks, commits and the mirror. No tensors."""
