"""Knowledge distillation with a train_step that calls a frozen teacher, for `--task=examples.distiller:task`."""

import keras
import numpy as np
import tensorflow as tf

FEATURE_COUNT = 8
CLASS_COUNT = 4
TEMPERATURE = 2.0


class Distiller(keras.Model):
    def __init__(self, teacher, student, **kwargs):
        super().__init__(**kwargs)
        self.teacher = teacher
        self.teacher.trainable = False
        self.student = student
        self.loss_tracker = keras.metrics.Mean(name="loss")
        self.built = True

    @property
    def metrics(self):
        return [self.loss_tracker]

    def call(self, x, training=False):
        return self.student(x, training=training)

    def train_step(self, data):
        x, labels = data
        soft_labels = tf.nn.softmax(tf.cast(self.teacher(x, training=False), tf.float32) / TEMPERATURE)
        with tf.GradientTape() as tape:
            logits = tf.cast(self.student(x, training=True), tf.float32)
            losses = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)
            losses += TEMPERATURE**2 * keras.losses.kl_divergence(soft_labels, tf.nn.softmax(logits / TEMPERATURE))
            scaled_loss = self.optimizer.scale_loss(tf.nn.compute_average_loss(losses))
        weights = self.student.trainable_weights
        self.optimizer.apply(tape.gradient(scaled_loss, weights), weights)
        self.loss_tracker.update_state(losses)
        return {"loss": self.loss_tracker.result()}


def build_classifier(width, name):
    layers = [keras.layers.Dense(width, "relu", name="hidden"), keras.layers.Dense(CLASS_COUNT, name="logits")]
    return keras.Sequential([keras.Input([FEATURE_COUNT]), *layers], name=name)


def task():
    x = np.random.default_rng(0).normal(size=(512, FEATURE_COUNT)).astype(np.float32)
    teacher = build_classifier(2 * FEATURE_COUNT, "teacher")
    # The class is the index of the largest of the first features, and these weights compute exactly those features.
    hidden_kernel = np.hstack([np.eye(FEATURE_COUNT), -np.eye(FEATURE_COUNT)])
    logits_kernel = 4 * hidden_kernel.T[:, :CLASS_COUNT]
    teacher.set_weights([hidden_kernel, np.zeros(2 * FEATURE_COUNT), logits_kernel, np.zeros(CLASS_COUNT)])
    model = Distiller(teacher, build_classifier(8, "student"))
    model.compile(keras.optimizers.Adam(0.01))
    return {"model": model, "data": (x, x[:, :CLASS_COUNT].argmax(1))}
