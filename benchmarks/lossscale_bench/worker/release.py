"""What the installed TensorFlow and Keras can run. A worker also runs in releases that lossscale does not support."""

import importlib
import re
from types import ModuleType

import keras
import tensorflow as tf

from lossscale_bench.cases import Case
from lossscale_bench.errors import UnsupportedError

MINIMUM_TENSORFLOW = (2, 17)
MINIMUM_KERAS = (3, 6)


def parse_version(version: str) -> tuple[int, ...]:
    """Returns the major and minor numbers of `version`."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def is_keras_2() -> bool:
    return parse_version(keras.__version__) < (3, 0)


def check_case_support(case: Case) -> None:
    """Raises `UnsupportedError` if this release cannot run `case`."""
    if case.implementation not in ("bare", "stock"):
        import_lossscale()
    # These call the all-reduce inside `merge_call`, where it does nothing. A step in XLA has no `merge_call`.
    omits_all_reduce = (3, 0) <= parse_version(keras.__version__) < (3, 5) and case.mode != "xla"
    if omits_all_reduce and case.devices > 1 and case.optimizer in ("keras_adam", "own"):
        raise UnsupportedError(
            f"the optimizers of Keras {keras.__version__} do not sum the replicas' gradients. Keras 3.5 fixes that"
        )


def import_lossscale() -> ModuleType:
    """Returns the package `lossscale`, or raises `UnsupportedError` if it does not support this release."""
    if parse_version(tf.__version__) < MINIMUM_TENSORFLOW or parse_version(keras.__version__) < MINIMUM_KERAS:
        raise UnsupportedError(
            "lossscale requires TensorFlow {}.{} and Keras {}.{}".format(*MINIMUM_TENSORFLOW, *MINIMUM_KERAS)
            + f", and this release is TensorFlow {tf.__version__} with Keras {keras.__version__}"
        )
    return importlib.import_module("lossscale")
