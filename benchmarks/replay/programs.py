"""The steps that can be replayed."""

# By name: the workload, its size, and whether the gradients are inputs instead of being computed.
PROGRAMS = {
    "update": ("dense", 18, True),
    "small_update": ("dense", 1, True),
    "small": ("dense", 1, False),
    "dense": ("dense", 18, False),
    "dense_x10": ("dense", 180, False),
    "transformer": ("transformer", None, False),
    "resnet50": ("resnet50", None, False),
}
