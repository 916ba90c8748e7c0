"""Models of Transformers and PEFT: what travels with them, and the layout of their own files."""
