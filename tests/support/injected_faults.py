"""Small models in mixed_float16, each with one known fault or none. The layer at fault is named "faulty"."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from tests.support.small_models import (
    SPARSE_LOSS,
    Block,
    FunctionLayer,
    NumpyDropout,
    OffsetLayer,
    PenaltyLayer,
    UncastLoss,
    X,
    Y,
    add_infinite_mask,
    apply_seeded_dropout,
    average_pixels,
    build_attention,
    build_corrupted,
    build_embedding,
    build_float_ids,
    build_force_field,
    build_functional,
    build_gradient_layer,
    build_hidden_overflow,
    build_nan_slot,
    build_nan_weight,
    build_normalization,
    build_pooling,
    build_regression_head,
    build_rescaling,
    build_saturated_head,
    build_saturation,
    build_sequential,
    build_shared_overflow,
    build_steep_identity,
    build_subclassed,
    build_wide_normalization,
    build_with_optimizer,
    build_without_input,
    compute_half_mse,
    compute_normalized_loss,
    fill_missing,
    multiply_mask_constant,
    normalize_rms,
    replace_element,
    require_float32,
)

# By name: the cause, the name of the layer, and a function that returns (model, x, y).
INJECTED_FAULTS = {
    "plain": ("none", None, build_sequential),
    "dropout and noise": ("none", None, lambda: build_sequential(layers.Dropout(0.9), layers.GaussianNoise(1.0))),
    "dropout in a layer's own code": (
        "none",
        None,
        lambda: build_sequential(FunctionLayer(lambda x: tf.nn.dropout(x, 0.5))),
    ),
    "dropout with a fixed seed": ("none", None, lambda: build_sequential(Block(layers.Dense(8), apply_seeded_dropout))),
    "normalizations": (
        "none",
        None,
        lambda: build_sequential(build_rescaling(1e3), layers.LayerNormalization(), layers.BatchNormalization()),
    ),
    "attention, masks and a recurrent layer": ("none", None, lambda: build_attention(lambda x: x)),
    "a mask's -inf before a softmax": (
        "none",
        None,
        lambda: build_sequential(FunctionLayer(add_infinite_mask), layers.Softmax()),
    ),
    "a branch too small to matter": (
        "none",
        None,
        lambda: build_functional(lambda x: x + build_rescaling(1e-9)(layers.Dense(8)(x))),
    ),
    "large input, rescaled in float32": (
        "none",
        None,
        lambda: build_functional(build_rescaling(1e-6, dtype="float32"), X * 1e6),
    ),
    "subclassed": ("none", None, lambda: build_subclassed(Block(layers.Dense(8), normalize_rms))),
    "a weight's penalty": ("none", None, lambda: build_sequential(layers.Dense(8, kernel_regularizer="l2"))),
    "NumPy's generator in a layer": ("none", None, lambda: build_sequential(NumpyDropout())),
    "NaN for a missing value": (
        "none",
        None,
        lambda: build_sequential(FunctionLayer(fill_missing), x=replace_element(X, np.nan), first=False),
    ),
    "adapted": ("none", None, lambda: build_normalization(X * 10)),
    "a tape in call": ("none", None, build_force_field),
    "a tape in call, over dropout": ("none", None, lambda: build_force_field(layers.Dropout(0.5))),
    "a Jacobian in call": ("none", None, lambda: build_force_field(differentiate=tf.GradientTape.batch_jacobian)),
    "a softmax head that is sure and right": ("none", None, lambda: build_saturated_head("softmax", SPARSE_LOSS, 0)),
    "an infinite statistic that does no harm": (
        "none",
        None,
        lambda: build_corrupted(OffsetLayer(False), lambda o: o.offset, np.inf),
    ),
    "float16 weights": ("none", None, lambda: build_with_optimizer(keras.optimizers.Adam(epsilon=1e-3), "float16")),
    "a mean of 64x64 pixels": ("none", None, lambda: build_pooling(64)),
    "a plain mean in an XLA step": (
        "none",
        None,
        lambda: build_pooling(64, pooling=FunctionLayer(average_pixels), jit_compile=True),
    ),
    "a plain mean in an XLA function": (
        "none",
        None,
        lambda: build_pooling(64, pooling=FunctionLayer(tf.function(average_pixels, jit_compile=True))),
    ),
    "a grouped convolution": (
        "none",
        None,
        lambda: build_pooling(4, layers.Conv2D(2, 1), layers.Conv2D(2, 1, groups=2)),
    ),
    "150 ordinary columns": ("none", None, lambda: build_wide_normalization(5, 100)),
    "targets near 100 that differ by 1": ("none", None, lambda: build_regression_head(100, 100 + Y)),
    "gradient reversal": ("none", None, lambda: build_sequential(build_gradient_layer(tf.negative))),
    "small ids as floats": ("none", None, lambda: build_embedding(2049, 2048)),
    "an id that is rounded past the table": ("input", None, lambda: build_embedding(20000, 19999)),
    "one id that is rounded to another": ("input", None, lambda: build_embedding(30000, 19999, layers.Flatten())),
    "ids as floats": ("input", None, build_float_ids),
    "NaN in x": ("input", None, lambda: build_sequential(x=replace_element(X, np.nan))),
    "infinity in y": ("input", None, lambda: build_sequential(y=replace_element(Y, np.inf))),
    "x too large": ("input", None, lambda: build_sequential(x=replace_element(X, 7e4))),
    "x too large, functional": ("input", None, lambda: build_functional(layers.Dense(8), replace_element(X, -7e4))),
    "x too large, no Input": ("input", None, lambda: (build_without_input(), replace_element(X, 7e4), Y)),
    "an infinite moving mean": (
        "state",
        "faulty",
        lambda: build_corrupted(layers.BatchNormalization(name="faulty"), lambda layer: layer.moving_mean, np.inf),
    ),
    "an infinite moving variance, frozen": (
        "state",
        "faulty",
        lambda: build_corrupted(
            layers.BatchNormalization(name="faulty", trainable=False), lambda b: b.moving_variance, np.inf
        ),
    ),
    "a recurrent state": (
        "state",
        "faulty",
        lambda: build_corrupted(  # Keras 3.6 cannot build a stateful layer in a mixed policy.
            layers.SimpleRNN(2, stateful=True, dtype="float32", name="faulty"),
            lambda r: r.states[0],
            np.nan,
            X[:, None],
        ),
    ),
    "a statistic of a layer's own": (
        "state",
        "faulty",
        lambda: build_corrupted(OffsetLayer(), lambda o: o.offset, np.inf),
    ),
    "a frozen NaN weight": (
        "forward",
        "faulty",
        lambda: build_corrupted(layers.Dense(8, name="faulty", trainable=False), lambda layer: layer.bias, np.nan),
    ),
    "a softmax that rounds to 0": ("forward", "faulty", lambda: build_saturated_head("softmax", SPARSE_LOSS, 1)),
    "a softmax that is widened too late": (
        "forward",
        "faulty",
        lambda: build_saturated_head(
            "softmax", "categorical_crossentropy", [0.0, 1], layers.Activation("linear", dtype="float32")
        ),
    ),
    "a sigmoid that rounds to 1": (
        "forward",
        "faulty",
        lambda: build_saturated_head("sigmoid", "binary_crossentropy", [0.0, 1]),
    ),
    "overflow under a tape in call": ("forward", "faulty", lambda: build_force_field(*build_hidden_overflow())),
    "overflow": (
        "forward",
        "faulty",
        lambda: build_sequential(build_rescaling(1000), build_rescaling(1000, "faulty"), build_rescaling(1e-3)),
    ),
    "overflow that tanh hides": (
        "forward",
        "faulty",
        lambda: build_sequential(build_rescaling(6e4, "faulty"), layers.Activation("tanh")),
    ),
    "overflow to zeros": ("forward", "faulty", lambda: build_sequential(*build_hidden_overflow())),
    "overflow to zeros in one row": (
        "forward",
        "faulty",
        lambda: build_sequential(FunctionLayer(normalize_rms), x=replace_element(X, 3e3)),
    ),
    "overflow to zeros after dropout": (
        "forward",
        "faulty",
        lambda: build_sequential(layers.Dropout(0.5), *build_hidden_overflow()),
    ),
    "overflow to zeros with dropout inside": (
        "forward",
        "faulty",
        lambda: build_sequential(
            build_rescaling(1000), FunctionLayer(lambda x: apply_seeded_dropout(normalize_rms(x)))
        ),
    ),
    "overflow to zeros after a harmless -inf": (
        "forward",
        "faulty",
        lambda: build_sequential(
            FunctionLayer(add_infinite_mask, "mask"),
            layers.Softmax(),
            build_rescaling(2000),
            FunctionLayer(normalize_rms),
        ),
    ),
    "overflow to zeros beside large values": (
        "forward",
        "faulty",
        lambda: build_sequential(build_rescaling(300), FunctionLayer(lambda x: tf.concat([x, normalize_rms(x)], -1))),
    ),
    "overflow after a missing value": (
        "forward",
        "faulty",
        lambda: build_sequential(
            FunctionLayer(fill_missing, "fill"),
            build_rescaling(6e4, "faulty"),
            x=replace_element(X, np.nan),
            first=False,
        ),
    ),
    "a variance that does not fit": ("forward", "faulty", lambda: build_normalization(X * 1000)),
    "a given variance that does not fit": (
        "forward",
        "faulty",
        lambda: build_sequential(build_rescaling(1000), layers.Normalization(None, 0.0, 1e6, name="faulty")),
    ),
    "a variance that overflowed in adapt": ("state", "faulty", lambda: build_normalization(X * 1000, np.inf)),
    "mixed dtypes": (
        "forward",
        "faulty",
        lambda: build_subclassed(Block(layers.Dense(8), lambda x: x + tf.ones([8]), name="faulty")),
    ),
    "underflow": (
        "forward",
        "faulty",
        lambda: build_sequential(
            build_rescaling(1e-4), build_rescaling(1e-4, "faulty"), build_rescaling(1e4), build_rescaling(1e4)
        ),
    ),
    "0 times a mask's constant": (
        "forward",
        "faulty",
        lambda: build_sequential(FunctionLayer(multiply_mask_constant), layers.Softmax()),
    ),
    "a large constant in the first layer": (
        "forward",
        "faulty",
        lambda: build_sequential(FunctionLayer(lambda x: x * tf.cast(1e9, x.dtype)), first=False),
    ),
    "under a mask": ("forward", "faulty", lambda: build_attention(lambda x: tf.exp(x + 12))),
    "nested": (
        "forward",
        "faulty",
        lambda: build_sequential(keras.Sequential([Block(keras.Sequential(build_hidden_overflow()))])),
    ),
    "in a block's own code": (
        "forward",
        "faulty",
        lambda: build_sequential(Block(build_rescaling(1000), normalize_rms, name="faulty")),
    ),
    "in the graph's own operations": (
        "forward",
        "model",
        lambda: build_functional(lambda x: ops.square(build_rescaling(1000)(x))),
    ),
    "in a subclassed model": (
        "forward",
        "faulty",
        lambda: build_subclassed(Block(keras.Sequential(build_hidden_overflow()))),
    ),
    "in a shared layer": ("forward", "faulty", build_shared_overflow),
    "in a traced layer": (
        "forward",
        "faulty",
        lambda: build_sequential(build_rescaling(1000), FunctionLayer(tf.function(normalize_rms))),
    ),
    "on the way from float32": (
        "forward",
        "faulty",
        lambda: build_sequential(build_rescaling(1e6, dtype="float32"), build_rescaling(1e-6, "faulty")),
    ),
    "in float32 too": ("forward", "faulty", lambda: build_sequential(FunctionLayer(tf.math.log))),
    "an operation without a float16 kernel": ("forward", "faulty", build_saturation),
    "one variance of 150 overflows": ("forward", "faulty", lambda: build_wide_normalization(0, 400)),
    "one column of 150 is rounded": ("forward", "faulty", lambda: build_wide_normalization(2020, 0.3)),
    "targets near 600 that differ by 0.01": ("forward", "faulty", lambda: build_regression_head(600, 600 + Y / 100)),
    "the same targets, untrained": ("forward", "faulty", lambda: build_regression_head(0, 600 + Y / 100)),
    "the same targets, widened too late": (
        "forward",
        "faulty",
        lambda: build_regression_head(600, 600 + Y / 100, layers.Activation("linear", dtype="float32")),
    ),
    "a NaN weight": ("forward", "faulty", build_nan_weight),
    "square in the loss": ("loss", None, lambda: build_sequential(y=Y * 1000, loss=UncastLoss(compute_half_mse))),
    "finite but wrong loss": ("loss", None, lambda: build_sequential(loss=UncastLoss(compute_normalized_loss))),
    "logarithm in the loss": ("loss", None, lambda: build_sequential(loss=lambda y, outputs: tf.math.log(outputs))),
    "mixed dtypes in the loss": (
        "loss",
        None,
        lambda: build_sequential(loss=UncastLoss(lambda y, outputs: y - outputs)),
    ),
    "a weight's penalty that overflows": (
        "loss",
        "faulty",
        lambda: build_sequential(layers.Dense(8, kernel_regularizer=keras.regularizers.L2(1e38), name="faulty")),
    ),
    "a penalty": ("loss", "faulty", lambda: build_sequential(build_rescaling(300), PenaltyLayer(name="faulty"))),
    "steep gradient": (
        "backward",
        "faulty",
        lambda: build_sequential(FunctionLayer(build_steep_identity(1e4)), layers.Dense(8)),
    ),
    "root at 0": ("backward", "faulty", lambda: build_sequential(FunctionLayer(lambda x: tf.sqrt(x * 0)))),
    "steep and nested": (
        "backward",
        "faulty",
        lambda: build_subclassed(Block(Block(FunctionLayer(build_steep_identity(1e4))))),
    ),
    "steep in a block's own code": (
        "backward",
        "faulty",
        lambda: build_sequential(Block(layers.Dense(8), build_steep_identity(1e4), name="faulty")),
    ),
    "a weight's gradient": (
        "backward",
        "faulty",
        lambda: build_sequential(
            layers.Dense(8, kernel_initializer="zeros", name="faulty"), x=X * 3000, y=Y * 1000, first=False
        ),
    ),
    "a mean of 320x320 pixels": (
        "backward",
        "faulty",
        lambda: build_pooling(320, layers.Dense(1), pooling=FunctionLayer(average_pixels), jit_compile=True),
    ),
    "a gradient that adds a constant": (
        "backward",
        "faulty",
        lambda: build_sequential(build_gradient_layer(lambda upstream: upstream + 0.01), layers.Dropout(0.5)),
    ),
    "a gradient that is clipped": (
        "backward",
        "faulty",
        lambda: build_sequential(build_gradient_layer(lambda upstream: tf.clip_by_norm(upstream, 10))),
    ),
    "a gradient without a float16 kernel": (
        "backward",
        "faulty",
        lambda: build_sequential(build_gradient_layer(require_float32)),
    ),
    "large targets": ("backward", "last", lambda: build_sequential(y=Y * 1e7)),
    "an epsilon that is 0 in float16": (
        "update",
        "faulty",
        lambda: build_with_optimizer(keras.optimizers.Adam(epsilon=1e-8), "float16"),
    ),
    "a square that overflows in float16": (
        "update",
        "faulty",
        lambda: build_with_optimizer(keras.optimizers.RMSprop(epsilon=1e-3), "float16", Y + 1000),
    ),
    "an epsilon of 0": ("update", "faulty", lambda: build_with_optimizer(keras.optimizers.Adam(epsilon=0.0))),
    "a square that overflows in float32": (
        "update",
        "faulty",
        lambda: build_with_optimizer("adam", "float32", Y + 1e18, 100),
    ),
    "a NaN slot": ("update", None, build_nan_slot),
}
