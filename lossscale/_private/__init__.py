"""Every use of private TensorFlow and Keras API, each with what happens where it is missing."""

from lossscale._private import checkpoints, eager, graphs, keras, layers, patches, tapes, tensorflow

__all__ = ["checkpoints", "eager", "graphs", "keras", "layers", "patches", "tapes", "tensorflow"]
