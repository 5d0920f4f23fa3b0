"""Each example gives the same numbers on two devices as on one."""

import importlib
from pathlib import Path

import numpy as np
import pytest

from tests.support.harness import OLDEST_KERAS, assert_close, strategy_for


@pytest.mark.parametrize(
    "module, function, topology",
    [
        ("image_loss", "train", "two"),
        ("lstm_autoencoder", "train", "two"),
        ("padded_speech", "train", "central"),
        ("epoch_metrics", "evaluate", "two"),
        ("short_last_batch", "train", "two"),
    ],
)
def test_example(module, function, topology, monkeypatch):
    if OLDEST_KERAS and module == "short_last_batch":
        pytest.skip("the Mean metric of this Keras is wrong on several replicas")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    run = getattr(importlib.import_module(module), function)
    assert_close(np.hstack(run(strategy_for(topology))), np.hstack(run(strategy_for("one"))), 1e-4)
