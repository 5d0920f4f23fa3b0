"""Your own training as `examples.my_training:task`: a train_step, a schedule and tf.data."""

import keras
import numpy as np
import tensorflow as tf


class Classifier(keras.Model):
    def __init__(self, width):
        super().__init__()
        self.hidden = [keras.layers.Dense(width, "relu") for _ in range(2)]
        self.dropout = keras.layers.Dropout(0.1)
        self.logits = keras.layers.Dense(10, dtype="float32")
        self.mean_loss = keras.metrics.Mean(name="mean_loss")

    def call(self, inputs, training=False):
        x = inputs["features"]
        for layer in self.hidden:
            x = self.dropout(layer(x), training=training)
        return self.logits(x)

    def train_step(self, batch):
        inputs, labels, weights = batch
        with tf.GradientTape() as tape:
            loss = self.compute_loss(inputs, labels, self(inputs, training=True), weights)
            scaled = self.optimizer.scale_loss(loss)  # With a bare optimizer, this changes nothing.
        self.optimizer.apply(tape.gradient(scaled, self.trainable_weights), self.trainable_weights)
        self.mean_loss.update_state(loss)
        return {"mean_loss": self.mean_loss.result()}


def task(width=512):
    random = np.random.default_rng(0)
    x = random.normal(size=(2000, 64)).astype(np.float32)
    weights = random.random(2000, np.float32)
    data = tf.data.Dataset.from_tensor_slices(({"features": x}, x[:, :10].argmax(1), weights))
    learning_rate = keras.optimizers.schedules.CosineDecay(0.0, 10_000, warmup_target=1e-3, warmup_steps=100)
    model = Classifier(width)
    model.compile(keras.optimizers.AdamW(learning_rate), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return {"model": model, "data": data.shuffle(2000).batch(128).prefetch(2)}
