"""Metrics of one epoch, computed on several replicas and on one device."""

import numpy as np
import tensorflow as tf
from sklearn.metrics import precision_score, recall_score

from lossscale import gather


def compute_epoch_metrics(strategy):
    """Precision and recall of an epoch whose last batch has one row: through gather, and on one device."""
    scores, labels = np.random.default_rng(0).uniform(size=(2, 41)).astype(np.float32)
    predict = tf.function(lambda batch: gather(strategy.run(lambda s, y: (s > 0.5, y > 0.4), batch), strategy))
    dataset = tf.data.Dataset.from_tensor_slices((scores, labels)).batch(8)
    predicted, truth = map(np.concatenate, zip(*map(predict, strategy.experimental_distribute_dataset(dataset))))
    return [
        [float(f(*pair)) for f in (precision_score, recall_score)]
        for pair in ((truth, predicted), (labels > 0.4, scores > 0.5))
    ]
