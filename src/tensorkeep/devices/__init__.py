"""Staging memory, copies to and from devices, and checked access to a tensor's bytes."""
