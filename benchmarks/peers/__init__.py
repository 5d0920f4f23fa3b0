"""lossscale against Keras's wrapper and PyTorch's GradScaler, on models that are not workloads of the suite."""
