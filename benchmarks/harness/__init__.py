"""What the suites share.

| module | holds |
| --- | --- |
| `options` | the common command line, and the scratch folder |
| `gpt2` | GPT-2 with AdamW, whole or under FSDP2 |
| `contenders` | each tool's way to save and restore it |
| `disk` | the bare disk, a cold page cache, deleting between rounds |
| `process` | objects that live in processes of their own; a process's memory and reads |
| `ranks` | ranks that are threads, around a real `TCPStore` |
| `trial` | measured saves and restores, taken in turns |
| `report`, `chart` | tables, targets and the picture |
"""
