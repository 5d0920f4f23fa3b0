"""Inspects a model on one batch. Start with `analysis`, which runs the passes in order."""
