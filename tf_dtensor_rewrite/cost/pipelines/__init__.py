"""Pipelines: the tasks of a loop over micro-batches, their order, and their time and memory."""
