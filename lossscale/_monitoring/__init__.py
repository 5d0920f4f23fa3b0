"""The parts of `LossScaleMonitor`."""
