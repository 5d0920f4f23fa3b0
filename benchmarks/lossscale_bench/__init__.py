"""The lossscale benchmark suite. Importing it does not import TensorFlow."""

from lossscale_bench.api import compare_runs, load_breakdown, load_samples, load_summary

__all__ = ["compare_runs", "load_breakdown", "load_samples", "load_summary"]
__version__ = "0.3.0"
