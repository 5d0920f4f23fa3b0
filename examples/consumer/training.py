"""A library of another project that depends on lossscale."""

import keras

import lossscale


def descend(weight: keras.Variable, slopes: list[float]) -> lossscale.LossScaleOptimizer:
    """One SGD step on `slope * weight` for each slope."""
    optimizer = lossscale.LossScaleOptimizer(keras.optimizers.SGD(0.25))
    for slope in slopes:
        optimizer.minimize(lambda slope=slope: slope * weight, [weight])
    return optimizer
