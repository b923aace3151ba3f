"""The fourth phase: decides when each op of the per-device program runs."""
