"""A GAN as a Keras model with two optimizers, for `--task=examples.gan_model:task`."""

import keras
import numpy as np
import tensorflow as tf

LATENT_SIZE = 4


def compute_cross_entropy(label, logits):
    """Returns the loss of each example, in float32."""
    logits = tf.cast(logits[:, 0], tf.float32)
    return tf.nn.sigmoid_cross_entropy_with_logits(tf.fill(tf.shape(logits), label), logits)


class GAN(keras.Model):
    def __init__(self, generator, discriminator, **kwargs):
        super().__init__(**kwargs)
        self.generator = generator
        self.discriminator = discriminator
        self.seed_generator = keras.random.SeedGenerator(0)
        self.discriminator_loss = keras.metrics.Mean(name="discriminator_loss")
        self.generator_loss = keras.metrics.Mean(name="generator_loss")
        self.built = True

    @property
    def metrics(self):
        return [self.discriminator_loss, self.generator_loss]

    def compile(self, discriminator_optimizer, generator_optimizer, **kwargs):
        super().compile(**kwargs)
        self.discriminator_optimizer = discriminator_optimizer
        self.generator_optimizer = generator_optimizer

    def train_step(self, real):
        noise = keras.random.normal((tf.shape(real)[0], LATENT_SIZE), seed=self.seed_generator)

        with tf.GradientTape() as tape:
            fake = self.generator(noise, training=True)
            losses = compute_cross_entropy(1.0, self.discriminator(real, training=True))
            losses += compute_cross_entropy(0.0, self.discriminator(fake, training=True))
            scaled_loss = self.discriminator_optimizer.scale_loss(tf.nn.compute_average_loss(losses))
        weights = self.discriminator.trainable_weights
        self.discriminator_optimizer.apply(tape.gradient(scaled_loss, weights), weights)
        self.discriminator_loss.update_state(losses)

        with tf.GradientTape() as tape:
            losses = compute_cross_entropy(1.0, self.discriminator(self.generator(noise, training=True), training=True))
            scaled_loss = self.generator_optimizer.scale_loss(tf.nn.compute_average_loss(losses))
        weights = self.generator.trainable_weights
        self.generator_optimizer.apply(tape.gradient(scaled_loss, weights), weights)
        self.generator_loss.update_state(losses)
        return {metric.name: metric.result() for metric in self.metrics}


def build_network(input_size, output_size, name):
    layers = [keras.layers.Dense(16, "leaky_relu", name="hidden"), keras.layers.Dense(output_size, name="head")]
    return keras.Sequential([keras.Input([input_size]), *layers], name=name)


def task():
    real = np.random.default_rng(0).normal([2.0, -1.0], 0.5, size=(512, 2)).astype(np.float32)
    model = GAN(build_network(LATENT_SIZE, 2, "generator"), build_network(2, 1, "discriminator"))
    model.compile(keras.optimizers.Adam(0.003, beta_1=0.5), keras.optimizers.Adam(0.001, beta_1=0.5))
    return {"model": model, "data": tf.data.Dataset.from_tensor_slices(real).batch(32)}
