"""Threads, Ctrl-C, signals, forks and logging. No torch."""
