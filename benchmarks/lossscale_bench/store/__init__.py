"""The stored format, and the formats of other tools."""
