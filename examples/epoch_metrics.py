"""An epoch's precision and recall: gather the predictions, and never average the replicas' metrics."""

import numpy as np
import tensorflow as tf
from devices import compare
from sklearn.metrics import precision_score, recall_score

import lossscale


def evaluate(strategy: tf.distribute.Strategy) -> list[float]:
    scores, labels = np.random.default_rng(0).uniform(size=(2, 41))  # The last batch has one row.
    dataset = strategy.experimental_distribute_dataset(
        tf.data.Dataset.from_tensor_slices((scores, labels > 0.5)).batch(8)
    )

    @tf.function(reduce_retracing=True)
    def step(batch: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        return lossscale.gather(strategy.run(lambda score, label: (label, score > 0.5), batch), strategy)

    truth, predicted = map(np.concatenate, zip(*map(step, dataset)))
    return [precision_score(truth, predicted), recall_score(truth, predicted)]


if __name__ == "__main__":
    compare(evaluate)
