"""What the runtime needs when a mesh spans several processes."""
