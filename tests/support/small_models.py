"""Small models with their batches, and the layers with which faults are injected."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

X = np.random.default_rng(0).normal(size=(16, 8)).astype(np.float32)
Y = np.sin(X[:, :1])
SPARSE_LOSS = "sparse_categorical_crossentropy"
TOKENS = np.array([[3, 1, 4, 0], [1, 5, 0, 0]] * 8)


class FunctionLayer(keras.Layer):
    def __init__(self, function, name="faulty", **kwargs):
        super().__init__(name=name, **kwargs)
        self.function = function
        self.supports_masking = True

    def call(self, x):
        return self.function(x)


class Block(keras.Layer):
    """`after(inner(x))`, where `after` is the block's own code."""

    def __init__(self, inner, after=lambda x: x, **kwargs):
        super().__init__(**kwargs)
        self.children = {"inner": [inner]}
        self.after = after

    def call(self, x):
        return self.after(self.children["inner"][0](x))


class PenaltyLayer(keras.Layer):
    def call(self, x):
        self.add_loss(tf.cast(tf.reduce_sum(x * x), tf.float32))
        return x


class SubclassedModel(keras.Model):
    def __init__(self, middle):
        super().__init__()
        self.first = layers.Dense(8)
        self.middle = middle
        self.last = layers.Dense(1)

    def call(self, inputs, training=False):
        return self.last(self.middle(self.first(inputs["a"] + inputs["b"])))


def normalize_rms(x):
    return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + 1e-3)


def build_steep_identity(factor):
    """The identity, with its gradient multiplied by `factor` twice."""
    return tf.custom_gradient(lambda x: (tf.identity(x), lambda upstream: upstream * factor * factor))


def build_rescaling(factor, name=None, **kwargs):
    return layers.Rescaling(factor, name=name, **kwargs)


def build_sequential(*middle, x=X, y=Y, loss="mse", first=True):
    first_layers = [layers.Dense(8)] if first else []
    model = keras.Sequential([keras.Input([8]), *first_layers, *middle, layers.Dense(1, name="last")])
    model.compile("sgd", loss)
    return model, x, y


def build_functional(body, x=X, dtype=None):
    inputs = keras.Input(x.shape[1:], dtype=dtype)
    model = keras.Model(inputs, layers.Dense(1)(body(inputs)), name="model")
    model.compile("sgd", "mse")
    return model, x, Y


def build_subclassed(middle):
    model = SubclassedModel(middle)
    model.compile("sgd", "mse")
    return model, {"a": X, "b": X.astype(np.float64)}, Y


def replace_element(array, value):
    changed = array.copy()
    changed[3, 0] = value
    return changed


def build_shared_overflow():
    shared = build_rescaling(1000, "faulty")
    return build_functional(lambda x: shared(layers.Dense(8)(shared(x))))


def build_attention(mask_constant):
    def body(tokens):
        embedded = layers.Embedding(6, 8, mask_zero=True)(tokens)
        attended = layers.MultiHeadAttention(2, 4, dropout=0.5)(embedded, embedded)
        return layers.LSTM(4, dropout=0.5, recurrent_dropout=0.5)(FunctionLayer(mask_constant)(attended))

    return build_functional(body, TOKENS, "int32")


def compute_half_mse(y, outputs):
    return tf.reduce_mean(tf.square(tf.cast(y, outputs.dtype) - outputs))


def compute_normalized_loss(y, outputs):
    return tf.reduce_mean(tf.square(normalize_rms(outputs * 1000)))


def build_nan_weight():
    model, x, y = build_sequential(layers.Dense(8, name="faulty"))
    model.get_layer("faulty").bias.assign(np.full(8, np.nan))
    return model, x, y


def build_without_input(*stack):
    """Keras then gives the model a float16 input of its own."""
    model = keras.Sequential([*stack, layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def build_normalization(x, variance=None):
    layer = layers.Normalization(name="faulty")
    layer.build(x.shape)
    layer.adapt_variance.assign(x.var(0) if variance is None else np.full(8, variance))
    layer.finalize_state()
    return build_sequential(layer, x=x, first=False)


def build_float_ids():
    model = build_without_input(layers.Embedding(5000, 4), layers.Flatten())
    return model, np.arange(4000.0, 4032.0).reshape(16, 2), Y


class NumpyDropout(keras.Layer):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def call(self, x):
        return x * tf.constant(self.generator.random(x.shape[1:]) > 0.5, x.dtype)


def fill_missing(x):
    return tf.where(tf.math.is_nan(x), tf.zeros_like(x), x)


def add_infinite_mask(x):
    return x + tf.cast(tf.constant([0.0] * 7 + [-1e9]), x.dtype)


def multiply_mask_constant(x):
    return x + tf.cast(tf.constant([0.0] * 7 + [1.0]), x.dtype) * -1e9


def build_hidden_overflow():
    return [build_rescaling(1000), FunctionLayer(normalize_rms)]


def apply_seeded_dropout(x):
    return keras.random.dropout(x, 0.5, seed=1)


def build_saturated_head(activation, loss, y, *after):
    """Its logits are 30 and 0 whatever the input, and the first class is never the true one."""
    bias = keras.initializers.Constant([30.0, 0.0])
    head = layers.Dense(2, activation, kernel_initializer="zeros", bias_initializer=bias, name="faulty")
    model = keras.Sequential([keras.Input([8]), layers.Dense(8), head, *after])
    model.compile("sgd", loss)
    return model, X, np.array([y] * 16)


def build_corrupted(layer, variable, value, x=X):
    model = keras.Sequential([keras.Input(batch_shape=x.shape), layer, layers.Dense(1)])
    model.compile("sgd", "mse")
    variable(layer).assign(np.full(variable(layer).shape, value))
    return model, x, Y


class OffsetLayer(keras.Layer):
    """Adds a statistic in inference, and only reads it in training."""

    def __init__(self, used=True, name="faulty"):
        super().__init__(name=name)
        self.used = used
        self.offset = self.add_weight((), "zeros", trainable=False, name="offset")

    def call(self, x, training=False):
        return x + self.offset if self.used and not training else x


def build_with_optimizer(optimizer, dtype=None, y=Y, size=1):
    """The last input is always 0, and so are the gradients of its weights."""
    model = keras.Sequential([keras.Input([8]), layers.Dense(1, dtype=dtype, name="faulty")])
    model.compile(optimizer, "mse", auto_scale_loss=False)
    return model, X * ([size] * 7 + [0]), y


def build_nan_slot():
    model, x, y = build_with_optimizer(keras.optimizers.SGD(momentum=0.9))
    model.optimizer.build(model.trainable_weights)
    model.optimizer.momentums[1].assign([np.nan])
    return model, x, y


def build_embedding(size, last, *before):
    model = build_without_input(*before, layers.Embedding(size, 4), layers.Flatten())
    return model, np.append(np.arange(31.0), last).reshape(16, 2), Y


class ForceField(keras.Model):
    """Its output is the gradient of an energy."""

    def __init__(self, *middle, differentiate=tf.GradientTape.gradient):
        super().__init__()
        self.energy = keras.Sequential([layers.Dense(8, "tanh"), *middle, layers.Dense(1)])
        self.differentiate = differentiate

    def call(self, x, training=False):
        with tf.GradientTape() as tape:
            tape.watch(x)
            energy = self.energy(x, training=training)
        return -tf.reshape(self.differentiate(tape, energy, x), tf.shape(x))


def build_force_field(*middle, **kwargs):
    model = ForceField(*middle, **kwargs)
    model.compile("sgd", "mse")
    return model, X, -X


class UncastLoss(keras.Loss):
    """Leaves the outputs in their own dtype, as the loss of a custom loop does."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def __call__(self, y, outputs, sample_weight=None):
        return self.function(y, outputs)


def compile_model(*stack, x, y=Y, optimizer="sgd", **kwargs):
    model = keras.Sequential([keras.Input(x.shape[1:]), *stack])
    model.compile(optimizer, "mse", **kwargs)
    return model, x, y


def build_wide_normalization(mean, deviation):
    """Of 150 standard normal columns, one has `mean` and `deviation` instead."""
    x = np.random.default_rng(0).normal(size=(16, 150)).astype(np.float32)
    x[:, 7] = mean + deviation * x[:, 7]
    normalization = layers.Normalization(mean=x.mean(0), variance=x.var(0), name="faulty")
    return compile_model(normalization, layers.Dense(1), x=x)


def build_regression_head(bias, y, *after):
    head = layers.Dense(1, bias_initializer=keras.initializers.Constant(bias), name="faulty")
    return compile_model(layers.Dense(8, "tanh"), head, *after, x=X, y=y)


def build_pooling(size, *before, pooling=None, **kwargs):
    images = np.random.default_rng(0).uniform(0, 255, (2, size, size, 1)).astype(np.float32)
    pooling = pooling or layers.GlobalAveragePooling2D(name="faulty")
    return compile_model(*before, pooling, build_rescaling(1 / 255), layers.Dense(1), x=images, y=Y[:2], **kwargs)


def average_pixels(images):
    return tf.reduce_mean(images, (1, 2))


def build_saturation():
    """`adjust_saturation` has no float16 kernel."""
    images = np.random.default_rng(0).random((16, 2, 2, 3), np.float32)
    saturation = FunctionLayer(lambda images: tf.image.adjust_saturation(images, 1.5))
    return compile_model(saturation, layers.Flatten(), layers.Dense(1), x=images)


def build_gradient_layer(transform):
    """The identity, whose gradient is `transform(upstream)`."""
    return FunctionLayer(tf.custom_gradient(lambda x: (tf.identity(x), transform)))


def require_float32(tensor):
    return tf.math.real(tf.complex(tensor, tensor))
