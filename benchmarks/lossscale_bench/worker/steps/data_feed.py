"""A compiled model's data, arrays or a `tf.data.Dataset`, as an infinite stream of batches in host memory."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from lossscale_bench.errors import UsageError

_INSPECTED_BATCH_COUNT = 32


def count_rows(batch: Any) -> tf.Tensor:
    return tf.shape(tf.nest.flatten(batch)[0])[0]


def copy_to_host(arrays: Any) -> Any:
    """Returns `arrays` as tensors in host memory. By default `tf.constant` would place them on the first GPU."""
    with tf.device("CPU:0"):
        return tf.nest.map_structure(tf.constant, arrays)


def gather_rows(data: Any, indices: Any) -> Any:
    """Returns the rows of the tensors `data` at `indices`, without copying `data` to a GPU."""
    with tf.device("CPU:0"):
        return tf.nest.map_structure(lambda tensor: tf.gather(tensor, indices), data)


def _convert_like_fit(arrays: Any) -> Any:
    """`fit` casts floats to `floatx`, and passes `x` alone to `train_step` if there is no `y`."""
    if isinstance(arrays, list):
        arrays = tuple(arrays)
    if isinstance(arrays, tuple) and len(arrays) == 1 and not isinstance(arrays[0], tuple | list):
        arrays = arrays[0]
    return tf.nest.map_structure(
        lambda array: array.astype(keras.config.floatx(), copy=False) if array.dtype.kind == "f" else array, arrays
    )


class DataFeed:
    """If `batch_size` is None, a dataset keeps its own batches."""

    def __init__(self, data: Any, name: str, batch_size: int | None) -> None:
        self._name = name
        self._batch_size = batch_size
        self.is_dataset = isinstance(data, tf.data.Dataset)
        if self.is_dataset:
            if any(getattr(spec, "shape", None) == tf.TensorShape([]) for spec in tf.nest.flatten(data.element_spec)):
                raise UsageError(f"The dataset of {name} is not batched. Add .batch(32) to it.")
        elif not tf.nest.flatten(data):
            raise UsageError(f"The data of {name} is empty.")
        self.data = data if self.is_dataset else _convert_like_fit(data)

    def with_batch_size(self, batch_size: int | None) -> "DataFeed":
        return DataFeed(self.data, self._name, batch_size) if batch_size else self

    @functools.cached_property
    def _dataset_batch_sizes(self) -> list[int]:
        sizes = [int(count_rows(batch)) for batch in self.data.take(_INSPECTED_BATCH_COUNT)]
        if not sizes:
            raise UsageError(f"The dataset of {self._name} is empty.")
        return sizes

    @property
    def _has_short_last_batch(self) -> bool:
        """Whether the dataset has so few batches that a short last one would bias the step time."""
        *others, last = self._dataset_batch_sizes
        return len(others) + 1 < _INSPECTED_BATCH_COUNT and len(set(others)) == 1 and last < others[0]

    @functools.cached_property
    def batch_size(self) -> int:
        """The number of examples in one device's batch, or its mean if it varies."""
        if self._batch_size or not self.is_dataset:
            return self._batch_size or 32
        sizes = self._dataset_batch_sizes
        return sizes[0] if self._has_short_last_batch else round(np.mean(sizes))

    @functools.cached_property
    def first_batch(self) -> Any:
        """One device's first batch."""
        if self.is_dataset:
            return next(iter(self.create_stream(1)))
        return self._select_rows(np.arange(self.batch_size))

    def _select_rows(self, indices: np.ndarray) -> Any:
        return copy_to_host(tf.nest.map_structure(lambda array: array[indices % len(array)], self.data))

    def discard_data(self) -> None:
        """Frees everything except `first_batch` and `batch_size`."""
        self._batch_size = self.batch_size
        self.data = self.first_batch

    def create_stream(self, device_count: int) -> tf.data.Dataset:
        """Returns infinitely many global batches. Arrays wrap around, so none of their batches is short."""
        size = self.batch_size * device_count
        if not self.is_dataset:
            tensors = copy_to_host(self.data)
            indices = tf.data.Dataset.range(len(tf.nest.flatten(tensors)[0])).repeat().batch(size, drop_remainder=True)
            return indices.map(lambda rows: gather_rows(tensors, rows)).prefetch(2)
        if self._dataset_batch_sizes and (self._batch_size or device_count > 1):
            return self.data.repeat().rebatch(size, drop_remainder=True)
        if self._has_short_last_batch:
            return self.data.filter(lambda *batch: count_rows(batch) == size).repeat()
        return self.data.repeat()

    def create_stream_after(self, batch: Any, repeat_count: int | None, device_count: int) -> tf.data.Dataset:
        """Gives every device `batch` for `repeat_count` steps, or for all steps if None, and then the stream."""
        with tf.device("CPU:0"):
            if device_count > 1:
                batch = tf.nest.map_structure(lambda part: tf.concat([part] * device_count, 0), batch)
            repeated = tf.data.Dataset.from_tensors(batch).repeat(repeat_count)
        return repeated if repeat_count is None else repeated.concatenate(self.create_stream(device_count))

    def iterate_batches(self, sizes: Sequence[int]) -> Iterator[Any]:
        """Yields a batch of each of `sizes`. A dataset's batch is truncated or repeated, so its padding is kept."""
        if self.is_dataset:
            for size, batch in zip(sizes, self.create_stream(1)):
                yield gather_rows(batch, np.arange(size) % int(count_rows(batch)))
        else:
            for size, end in zip(sizes, itertools.accumulate(sizes)):
                yield self._select_rows(np.arange(end - size, end))
