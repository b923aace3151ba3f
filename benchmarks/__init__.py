"""Times this project beside DTensor, JAX and unsharded TensorFlow. See docs/performance.md."""
