"""A saved step with its arguments, and the checks of its values. It needs only NumPy and an XLA runtime."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

IMPLEMENTATIONS = ("bare", "stock", "lossscale")
WARM_UP_STEPS = 25
_TOLERANCE = 0.01


def create_initial_value(argument: dict[str, Any], index: int) -> np.ndarray:
    """An input or a weight gets the same value in the programs of all optimizers."""
    shape = argument["shape"]
    random = np.random.default_rng(index if argument.get("position") is None else argument["position"])
    if argument["role"] == "input":
        value = random.random(shape) * (argument["most"] or 1)
    elif argument["role"] == "weight" and len(shape) > 1:
        value = random.standard_normal(shape, np.float32) * np.sqrt(2 / np.prod(shape[:-1]))
    else:
        value = np.full(shape, argument["initial"])
    return value.astype(argument["dtype"])


class Program:
    """`execute` maps the arguments to the results, of which the loss is first. `put` copies an array to the device."""

    def __init__(
        self, stored: dict[str, Any], execute: Callable[[list[Any]], Sequence[Any]], put: Callable[[np.ndarray], Any]
    ) -> None:
        self.note = stored["note"]
        self.arguments = stored["arguments"]
        self.is_update = stored["is_update"]
        self._execute = execute
        self._put = put
        self._aliases = [(int(result), argument) for result, argument in stored["replaces"].items()]
        self._values = [put(create_initial_value(argument, index)) for index, argument in enumerate(self.arguments)]

    def run_steps(self, step_count: int = 1) -> float:
        """Returns the last step's loss."""
        for _ in range(step_count):
            results = self._execute(self._values)
            for result, argument in self._aliases:
                self._values[argument] = results[result]
        return float(results[0])

    def find_indices(self, *roles: str) -> list[int]:
        keys = [
            (argument["role"], argument.get("position") or 0, index)
            for index, argument in enumerate(self.arguments)
            if argument["role"] in roles
        ]
        return [index for *_, index in sorted(keys)]

    def read_arguments(self, *roles: str) -> list[np.ndarray]:
        return [np.array(self._values[index]) for index in self.find_indices(*roles)]

    def count_applied_steps(self) -> int:
        return int(self.read_arguments("iterations")[0])

    def is_step_skipped(self, index: int, faulty_value: Any, scale_factor: float = 0.5) -> bool:
        """Whether a step with that argument changes no weight or slot, and multiplies the scale by `scale_factor`."""
        before = self.read_arguments("weight", "slot", "iterations")
        (scale,) = self.read_arguments("scale")
        original_value = self._values[index]
        self._values[index] = self._put(np.asarray(faulty_value, np.float32))
        self.run_steps()
        self._values[index] = original_value
        is_unchanged = all(map(np.array_equal, before, self.read_arguments("weight", "slot", "iterations")))
        return bool(is_unchanged and self.read_arguments("scale")[0] == max(scale * scale_factor, 1))


def check_programs(programs: Mapping[str, Program]) -> dict[str, Any]:
    """Returns the results of the checks, and under "right" whether all passed."""
    return _check_update(programs["lossscale"]) if programs["lossscale"].is_update else _check_step(programs)


def _check_update(program: Program) -> dict[str, Any]:
    """Compares three steps with Adam in NumPy. Then injects one non-finite element at a time into each gradient."""
    gradients = program.read_arguments("input")
    initial_weights = program.read_arguments("weight")
    (scale,) = program.read_arguments("scale")
    (rate,) = program.read_arguments("rate")
    program.run_steps(3)
    corrections = [np.sqrt(1 - 0.999**step) for step in (1, 2, 3)]
    errors = []
    for gradient, initial, weight in zip(gradients, initial_weights, program.read_arguments("weight"), strict=True):
        unscaled = gradient.astype(np.float64) / scale
        expected = initial - sum(rate * each * unscaled / (each * unscaled + 1e-7) for each in corrections)
        errors.append(np.abs(weight - expected).max() / (3 * rate))
    skips = []
    for index, gradient in zip(program.find_indices("input"), gradients):
        for element, value in ((0, np.nan), (gradient.size // 3, -np.inf), (-1, np.inf)):
            faulty = gradient.copy()
            faulty.flat[element] = value
            skips.append(program.is_step_skipped(index, faulty))
    error = float(np.max(errors))
    is_correct = error < _TOLERANCE and all(skips)
    return {"right": is_correct, "error_as_share_of_update": error, "faults": len(skips), "skipped": sum(skips)}


def _check_step(programs: Mapping[str, Program]) -> dict[str, Any]:
    """All must start from one loss and train, and lossscale must skip a loss that is NaN, infinite or too large."""
    losses = {name: [program.run_steps(), program.run_steps(WARM_UP_STEPS)] for name, program in programs.items()}
    applied = {name: program.count_applied_steps() for name, program in programs.items()}
    program = programs["lossscale"]
    (gain_index,) = program.find_indices("gain")
    # Only an overflow of the gradients of a finite loss lowers the scale.
    faults = ((np.nan, 1.0), (np.inf, 1.0), (1e12, 0.5))
    skips = [program.is_step_skipped(gain_index, gain, scale_factor) for gain, scale_factor in faults]
    first, last = losses["lossscale"]
    bare_first, bare_last = losses["bare"]
    trains = last < first or (last < np.inf and not bare_last < bare_first)  # A very deep model may first get worse.
    is_correct = bool(abs(first / bare_first - 1) < _TOLERANCE and trains and all(skips))
    counts = {"applied": applied, "faults": len(skips), "skipped": sum(skips)}
    return {"right": is_correct, "first_and_last_loss": losses, **counts}
