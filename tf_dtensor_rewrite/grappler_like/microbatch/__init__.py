"""Splits the batch of a step in time: gradient accumulation on one mesh, a pipeline on several."""
