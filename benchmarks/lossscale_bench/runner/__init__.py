"""Hosts, environments, processes, and what to sample next. Never imports TensorFlow."""
