"""Workloads, steps, proof, timing and counts: the only place that runs a step."""
