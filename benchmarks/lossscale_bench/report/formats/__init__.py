"""Output formats: terminal text, Markdown, HTML, CSV and TensorBoard."""
