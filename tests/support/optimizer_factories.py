"""Factories for the optimizers of each family."""

import inspect

import keras
import tensorflow as tf
import tf_keras

K, V1, LEGACY = keras.optimizers, tf.compat.v1.train, tf_keras.optimizers.legacy
NOT_ALGORITHMS = {"Optimizer", "LossScaleOptimizer", "MultiOptimizer"}
KERAS = {
    n: c for n, c in vars(K).items() if inspect.isclass(c) and issubclass(c, K.Optimizer) and n not in NOT_ALGORITHMS
}
OTHERS = {
    "tf_keras": lambda: tf_keras.optimizers.AdamW(0.1, weight_decay=0.5, global_clipnorm=0.5, use_ema=True),
    "legacy": lambda: LEGACY.Adam(tf_keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5), clipnorm=0.5),
    "v1_adam": lambda: V1.AdamOptimizer(0.1),
    "v1_momentum": lambda: V1.MomentumOptimizer(0.1, 0.9),
}
