"""Replays the compiled training steps with JAX, on a GPU that TensorFlow need not support."""
