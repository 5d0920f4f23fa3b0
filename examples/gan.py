"""A GAN in float16: two optimizers, each in a wrapper with a scale of its own.

The two losses have gradients of different sizes, so one scale would not fit both. An overflow skips only the step of
the network that had it.
"""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

import lossscale

CENTRE, NOISE, BATCH, STEPS = (2.0, -1.0), 4, 128, 1500


def network(inputs: int, outputs: int) -> keras.Model:
    hidden = keras.layers.Dense(32, "leaky_relu", dtype="mixed_float16")
    model = keras.Sequential([keras.Input([inputs]), hidden, keras.layers.Dense(outputs, dtype="mixed_float16")])
    adam = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(2e-3, STEPS), beta_1=0.5)
    model.compile(lossscale.LossScaleOptimizer(adam))
    return model


def make_step(generator: keras.Model, critic: keras.Model) -> Callable[[tf.Tensor], None]:
    def scores(points: tf.Tensor) -> tf.Tensor:
        return tf.cast(critic(points, training=True), tf.float32)  # The loss is taken in float32.

    @tf.function
    def step(real: tf.Tensor) -> None:
        with tf.GradientTape(persistent=True) as tape:
            on_fake = scores(generator(tf.random.normal([BATCH, NOISE]), training=True))
            critic_loss = lossscale.reduce_loss(tf.nn.softplus(on_fake) + tf.nn.softplus(-scores(real)))
            generator_loss = lossscale.reduce_loss(tf.nn.softplus(-on_fake))
            # Each loss is scaled by the wrapper that will get its gradients.
            scaled = critic.optimizer.scale_loss(critic_loss), generator.optimizer.scale_loss(generator_loss)
        gradients = [tape.gradient(loss, net.trainable_weights) for loss, net in zip(scaled, (critic, generator))]
        for found, net in zip(gradients, (critic, generator)):
            net.optimizer.apply(found, net.trainable_weights)

    return step


def train() -> tuple[keras.Model, keras.Model]:
    """Learns a cloud of points around `CENTRE`. One batch on the way is spoilt."""
    keras.utils.set_random_seed(0)
    generator, critic = network(NOISE, 2), network(2, 1)
    step = make_step(generator, critic)
    for i in range(STEPS):
        real = np.random.normal(CENTRE, 0.5, (BATCH, 2)).astype(np.float32)
        if i == STEPS // 2:
            real[0] = np.nan  # It reaches the critic's gradients, and not the generator's.
        step(real)
    return generator, critic


if __name__ == "__main__":
    generator, critic = train()
    centre = np.mean(generator(np.random.normal(size=(4096, NOISE))), 0, np.float32)
    print(f"The generator's points lie around {centre.round(2)}, and the real ones around {CENTRE}.")
    for name, net in (("generator", generator), ("critic", critic)):
        print(f"{name}: scale {float(net.optimizer.loss_scale()):g}, skipped steps {int(net.optimizer.skipped_steps)}")
