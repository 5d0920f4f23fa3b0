"""Default labels of runs that are read together."""

import collections
from collections.abc import Sequence

from lossscale_bench.store.schema import Run


def assign_default_labels(runs: Sequence[Run]) -> None:
    """Labels the unlabelled `runs` that share a TensorFlow version but not a Keras version with both.

    A label such as `2.22.1+keras.3.15.0` is a valid version, and sorts by TensorFlow and then by Keras.
    """
    unlabelled = [(run, run.software) for run in runs if run.software and not run.label]
    keras_versions = collections.defaultdict(set)
    for _, software in unlabelled:
        keras_versions[software.tensorflow].add(software.keras)
    for run, software in unlabelled:
        if len(keras_versions[software.tensorflow]) > 1:
            separator = "." if "+" in software.tensorflow else "+"
            run.label = f"{software.tensorflow}{separator}keras.{software.keras}"
