"""The GPU target."""
