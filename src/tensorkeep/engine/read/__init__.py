"""The restore pipeline."""
