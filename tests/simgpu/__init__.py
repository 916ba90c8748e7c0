"""Two simulated GPUs for the CPU build of torch. `python -m tests.simgpu cuda -m pytest tests/gpu` runs on them.

Each stream is a thread, so a missing wait gives wrong bits, and host code that follows a device pointer crashes.
Only copies with pinned memory are asynchronous. A freed block is used again at once on its own stream.

There is no driver and no true timing, and collectives make the host wait. It overwrites torch's CUDA stub and supplies
private functions of torch, so it is tied to the version in `constraints.txt`.
"""
