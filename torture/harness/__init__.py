"""What every fault is tried with: a state, the contenders, real processes, and a tap on their file operations."""
