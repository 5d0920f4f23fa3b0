"""Implements `cure`: searches for the layers to keep in float32, and commits the result. Start with `cure`."""
