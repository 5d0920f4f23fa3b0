"""The training experiments of `parity` and `numerics`."""
