"""Seeded random programs. `python -m tests.random_programs 0 3000` checks a range of seeds."""
