"""A variational autoencoder with its own train_step and no targets, for `--task=examples.vae:task`."""

import keras
import numpy as np
import tensorflow as tf

FEATURE_COUNT = 8
LATENT_SIZE = 2


@keras.saving.register_keras_serializable("examples")
class VAE(keras.Model):
    """Has no `call`: the sampling and the loss are in `train_step`."""

    def __init__(self, initial_log_variance=0.0, **kwargs):
        super().__init__(**kwargs)
        self.initial_log_variance = initial_log_variance
        inputs = keras.Input([FEATURE_COUNT])
        hidden = keras.layers.Dense(32, "tanh", name="encoder_hidden")(inputs)
        mean = keras.layers.Dense(LATENT_SIZE, name="mean")(hidden)
        bias = keras.initializers.Constant(initial_log_variance)
        log_variance = keras.layers.Dense(LATENT_SIZE, bias_initializer=bias, name="log_variance")(hidden)
        self.encoder = keras.Model(inputs, [mean, log_variance], name="encoder")
        self.decoder = keras.Sequential(
            [
                keras.Input([LATENT_SIZE]),
                keras.layers.Dense(32, "tanh", name="decoder_hidden"),
                keras.layers.Dense(FEATURE_COUNT, name="reconstruction"),
            ],
            name="decoder",
        )
        self.seed_generator = keras.random.SeedGenerator(0)
        self.loss_tracker = keras.metrics.Mean(name="loss")
        self.built = True

    @property
    def metrics(self):
        return [self.loss_tracker]

    def train_step(self, x):
        with tf.GradientTape() as tape:
            mean, log_variance = self.encoder(x, training=True)
            noise = tf.cast(keras.random.normal(tf.shape(mean), seed=self.seed_generator), mean.dtype)
            reconstruction = self.decoder(mean + tf.exp(0.5 * log_variance) * noise, training=True)
            divergence = 0.5 * (tf.square(mean) + tf.exp(log_variance) - log_variance - 1)
            squared_error = tf.square(tf.cast(reconstruction, tf.float32) - tf.cast(x, tf.float32))
            losses = tf.reduce_sum(squared_error, -1) + 0.1 * tf.reduce_sum(tf.cast(divergence, tf.float32), -1)
            scaled_loss = self.optimizer.scale_loss(tf.nn.compute_average_loss(losses))
        self.optimizer.apply(tape.gradient(scaled_loss, self.trainable_weights), self.trainable_weights)
        self.loss_tracker.update_state(losses)
        return {"loss": self.loss_tracker.result()}

    def get_config(self):
        return {**super().get_config(), "initial_log_variance": self.initial_log_variance}


def task(initial_log_variance=0.0):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(512, LATENT_SIZE)) @ generator.normal(size=(LATENT_SIZE, FEATURE_COUNT))
    model = VAE(initial_log_variance)
    model.compile(keras.optimizers.Adam(0.01))
    return {"model": model, "data": tf.data.Dataset.from_tensor_slices(x.astype(np.float32)).batch(32)}


def overflowing_task():
    """`exp(log_variance)` exceeds 65504, the largest float16 value, from the first step."""
    return task(initial_log_variance=12.0)
