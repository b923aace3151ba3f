"""The first phase: one flat list of ops with known shapes, and nothing roundabout in it."""
