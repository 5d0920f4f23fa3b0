"""The content of each page and section."""
