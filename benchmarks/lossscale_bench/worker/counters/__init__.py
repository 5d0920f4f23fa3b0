"""Counts what a step executes and launches."""
