"""The whole model, wrapped and bare, over random sequences of steps, faults, freezes, saves and loads."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import lossscale
from tests.support.harness import INF, NAN, assert_close

K = keras.optimizers
INNER = [
    lambda: K.SGD(0.05, momentum=0.9, weight_decay=0.1),
    lambda: K.Adam(0.05, global_clipnorm=0.5),
    lambda: K.RMSprop(K.schedules.ExponentialDecay(0.05, 1, 0.9), use_ema=True),
    lambda: K.Nadam(0.05),
]
EVENTS = ["step"] * 8 + ["fault"] * 3 + ["freeze"] * 3 + ["keras", "weights", "checkpoint", "pickle"]


def get_dense_weights(model):
    return model.weights[:4]


class Run:
    """One model and its optimizer. A bare one never sees the faults."""

    def __init__(self, make_optimizer, directory):
        self.make_optimizer, self.directory = make_optimizer, directory
        self.model = self.fresh([True, True])

    def fresh(self, trainable):
        layers = [
            keras.layers.Dense(2, activation, kernel_initializer=keras.initializers.GlorotUniform(seed))
            for seed, activation in ((1, None), (2, "tanh"))  # A frozen tanh in front would make an infinity harmless.
        ]
        recurrent = keras.layers.SimpleRNN(
            2, stateful=True, kernel_initializer="ones", recurrent_initializer="identity"
        )
        recurrent.trainable = False
        statistics = keras.layers.BatchNormalization(momentum=0.5, center=False, scale=False)
        model = keras.Sequential([keras.Input([1, 2], batch_size=3), *layers, statistics, recurrent])
        model.compile(self.make_optimizer(), "mse")
        model.optimizer.build(get_dense_weights(model))
        for layer, value in zip(layers, trainable):
            layer.trainable = value
        return model

    def step(self, x):
        model, optimizer = self.model, self.model.optimizer
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_mean(model(x[:, None], training=True) ** 2))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    def freeze(self, trainable):
        for layer, value in zip(self.model.layers, trainable):
            layer.trainable = value
        if any(v not in map(id, self.get_built_variables()) for v in map(id, self.model.trainable_weights)):
            self.model.compile(self.make_optimizer(), "mse")  # As after any thaw of what an optimizer never saw.
            self.model.optimizer.build(get_dense_weights(self.model))

    def get_built_variables(self):
        return getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)._trainable_variables

    def reload(self, way):
        old = self.model
        if way == "keras":
            old.save(self.directory / "m.keras")
            self.model = keras.saving.load_model(self.directory / "m.keras")
        elif way == "pickle":
            self.model = pickle.loads(pickle.dumps(old))
        elif len(self.get_built_variables()) == len(get_dense_weights(old)):
            new = self.model = self.fresh([layer.trainable for layer in old.layers[:2]])
            if way == "weights":
                old.save_weights(self.directory / "m.weights.h5")
                new.load_weights(self.directory / "m.weights.h5")
            else:
                saved, loaded = (tf.train.Checkpoint(weights=m.weights, optimizer=m.optimizer) for m in (old, new))
                loaded.read(saved.write(str(self.directory / "c"))).expect_partial()

    def state(self):
        inner = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        # Until the first update, which ignores them, the wrapper's moving averages hold the weights and not 0.
        slots = [v for v in inner.variables if int(inner.iterations) > 0 or not v.name.endswith("average")]
        return np.hstack([np.ravel(v.numpy()) for v in [*self.model.weights, *self.model.layers[-1].states, *slots]])


@pytest.mark.filterwarnings("ignore:Skipping")
@pytest.mark.parametrize("seed, jit", list(enumerate(["plain"] * 6 + ["compiled", "gpu_plan"])), indirect=["jit"])
def test_random_operation_sequence(seed, jit, tmp_path):
    random, make = np.random.default_rng(seed), INNER[(seed + seed // 4) % len(INNER)]

    def wrapper():
        return lossscale.LossScaleOptimizer(make(), lossscale.DynamicLossScale(64, 2), jit_compile=jit)

    bare, wrapped, events = Run(make, tmp_path), Run(wrapper, tmp_path), []
    for event in random.choice(EVENTS, 30):
        events.append(str(event))
        x, trainable = random.normal(size=(3, 2)), [[True, True], [True, False], [False, True]][random.integers(3)]
        before = wrapped.model.optimizer.get_weights()[:7]
        if event == "fault":
            x[random.integers(3), random.integers(2)] = random.choice([NAN, INF, -INF])
            wrapped.step(x)
            assert wrapped.model.optimizer.last_step_skipped, events
        for run in (bare, wrapped) if event != "fault" else ():
            run.step(x) if event == "step" else run.freeze(trainable) if event == "freeze" else run.reload(event)
        if event not in ("step", "fault", "freeze"):
            assert wrapped.model.optimizer.get_weights()[:7] == before, events  # The scale and the counters.
        assert_close(wrapped.state(), bare.state(), 1e-3, 1e-5)
