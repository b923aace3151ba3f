"""The last phase: turns the per-device program into the graph that one process runs."""
