"""Symbolic shape inference, by which one program serves arguments of many sizes."""
