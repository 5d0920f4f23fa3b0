"""Builds the training step of a case."""
