"""`tensorkeep check`: runs a training script with and without a stop, and compares checksums of its state.

In the command's process, `procedure` has `launch` run the script, and `compare` and `causes` judge each `trace`.
In the script's processes, `recorder` writes the events of `protocol`, and `redirect` keeps the saves in a temporary
folder. Only the script's side imports torch.
"""
