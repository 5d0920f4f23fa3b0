"""From tables to text, plots, HTML and TensorBoard logs."""
