"""Loss scaling for float16 training in TensorFlow."""

from lossscale.diagnosis import cure, diagnose, set_policy
from lossscale.log_max import LogMaxLossScale
from lossscale.monitor import LossScaleMonitor
from lossscale.optimizer import LossScaleOptimizer
from lossscale.reduction import gather, reduce_loss
from lossscale.scales import DynamicLossScale, FixedLossScale, LossScale
from lossscale.tape import LossScaleGradientTape

__all__ = [
    "DynamicLossScale",
    "FixedLossScale",
    "LogMaxLossScale",
    "LossScale",
    "LossScaleGradientTape",
    "LossScaleMonitor",
    "LossScaleOptimizer",
    "cure",
    "diagnose",
    "gather",
    "reduce_loss",
    "set_policy",
]
