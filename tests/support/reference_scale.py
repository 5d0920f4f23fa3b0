"""The rules of the scales in plain Python, as the reference for the tests."""

import dataclasses


@dataclasses.dataclass
class Dynamic:
    initial_loss_scale: float = 2**15
    increment_period: int = 2000
    multiplier: float = 2.0
    backoff: float = 0.5
    min_scale: float = 1.0
    max_scale: float = 2**24
    hysteresis: int = 1

    def __post_init__(self):
        self.scale, self.good, self.overflows = self.initial_loss_scale, 0, 0

    def step(self, finite):
        if not finite:
            self.good, self.overflows = 0, self.overflows + 1
            if self.overflows >= self.hysteresis:
                self.scale = max(self.scale * self.backoff, self.min_scale)
            return
        self.good += 1
        if self.good == self.increment_period:
            self.scale, self.good, self.overflows = min(self.scale * self.multiplier, self.max_scale), 0, 0

    def tape(self, finite_at):
        """One tape with a finite loss. Returns whether its gradients end up finite."""
        while not finite_at(self.scale):
            self.good, self.overflows = 0, self.overflows + 1
            if self.scale == self.min_scale:
                return False
            self.scale = max(self.scale * self.backoff, self.min_scale)
        self.step(True)
        return True
