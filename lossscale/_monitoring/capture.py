"""Captures the batch of a skipped step in `fit`, which never passes a batch to a callback."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras


class BatchCapture:
    """Wraps a model's `train_function` for one call at a time, so that healthy training is never intercepted.

    Attributes:
        batches: the batch of the last captured step that was skipped, as a list of each replica's part.
    """

    def __init__(self, model: keras.Model, count_skips: Callable[[], int]) -> None:
        self.batches: list[Any] = []
        self._model = model
        self._count_skips = count_skips
        self._train_function: Any = None

    def arm(self) -> None:
        """Intercepts the next call of the model's `train_function`."""
        if self._train_function is None:
            self._train_function = self._model.train_function
            self._model.train_function = self._run_train_function

    def disarm(self) -> None:
        if self._model.train_function == self._run_train_function:
            self._model.train_function = self._train_function
        self._train_function = None

    def _run_train_function(self, iterator: Iterator[Any]) -> Any:
        train_function = self._train_function
        self.disarm()
        # An older Keras traces the fetch of a batch. Its Python function still calls the same traced step.
        train_function = getattr(train_function, "python_function", train_function)
        first_batch = next(iterator)  # At the end of the data this raises StopIteration, as `fit` expects.
        other_batches = itertools.islice(iterator, self._model.steps_per_execution - 1)
        batches = self._observe_batches(itertools.chain([first_batch], other_batches))
        logs = train_function(batches)
        next(batches, None)  # Checks the last step.
        return logs

    def _observe_batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            skip_count = self._count_skips()
            yield batch
            if self._count_skips() > skip_count:
                self.batches = list(self._model.distribute_strategy.experimental_local_results(batch))
