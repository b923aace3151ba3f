"""Trades time for memory: runs ops in chunks, and makes values again instead of keeping them."""
