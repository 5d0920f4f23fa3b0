"""Flags and a progress bar that several commands share."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from lossscale_bench import metrics
from lossscale_bench.errors import UsageError

if TYPE_CHECKING:
    from lossscale_bench.store.schema import Run

COUNT_METRICS = ("counts", *metrics.COUNTS)


def define_output_flag(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "out", None, "The directory for the results. Default: a new one under results/.", flag_values=values
    )


def get_output_directory(values: flags.FlagValues, kind: str) -> Path:
    from lossscale_bench.store import run_directory

    return (Path(values.out).expanduser() if values.out else run_directory.get_default_directory(kind)).absolute()


def define_device_type_flag(values: flags.FlagValues) -> None:
    text = "auto takes GPUs where the driver lists any. CPU means logical devices."
    flags.DEFINE_enum("device_type", "auto", ["auto", "GPU", "CPU"], text, case_sensitive=False, flag_values=values)


def define_positive_flag(values: flags.FlagValues, name: str, default: float, text: str) -> None:
    flags.DEFINE_float(name, default, text, flag_values=values)
    flags.register_validator(name, lambda value: 0 < value < math.inf, "It must be above 0.", values)


class _Fraction(flags.ArgumentParser[float]):
    def parse(self, argument: str) -> float:
        text = str(argument)
        with contextlib.suppress(ValueError):
            if 0 <= (value := float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)) < 1:
                return value
        raise ValueError("write a fraction below 1, such as 0.05, or a percentage, such as 5%")


def define_threshold_flag(values: flags.FlagValues) -> None:
    flags.DEFINE(_Fraction(), "threshold", "0.05", "The smallest change that counts, as 0.05 or 5%.", values)


def get_threshold(values: flags.FlagValues, runs: Sequence["Run"]) -> float:
    """Returns --threshold if it is given, or else the threshold at which `runs` were sampled until decided."""
    stored = {run.pairing.threshold if run.pairing else None for run in runs}
    stored_threshold = stored.pop() if len(stored) == 1 and not values["threshold"].present else None
    return float(values.threshold if stored_threshold is None else stored_threshold)


def define_metric_flag(values: flags.FlagValues, default: str) -> None:
    text = (
        "What to judge. counts judges every count, and a count's name, such as launches, only that one. "
        f"Default: counts for runs of counts only, and otherwise {default}."
    )
    flags.DEFINE_enum("metric", None, ["overhead", "time", *COUNT_METRICS], text, flag_values=values)


def define_strict_flag(values: flags.FlagValues) -> None:
    text = "Exit 1 in place of 3: on an inconclusive, missing or failed case, and on an unfinished run."
    flags.DEFINE_bool("strict", False, text, flag_values=values)


def print_exit_reason(status: int, cause: str) -> int:
    """Prints `cause`, if any, and returns `status`."""
    if cause:
        print(f"lossscale: {''.join(c if c.isprintable() else ' ' for c in cause)}", file=sys.stderr)
    return status


def parse_counts(name: str, texts: Sequence[str]) -> list[int]:
    if not texts or not all(str(value).strip().isdecimal() and int(value) > 0 for value in texts):
        raise UsageError(f"--{name} takes integers from 1 up, such as 1,2,8, but got {','.join(texts)!r}.")
    return list(dict.fromkeys(map(int, texts)))


def parse_task_names(texts: Sequence[str], builtins: Sequence[str]) -> list[str]:
    from lossscale_bench.cases import is_function_reference

    for name in texts or [""]:
        if name not in builtins and not is_function_reference(name):
            raise UsageError(f"--task cannot be {name!r}. Valid values: {', '.join(builtins)}, or module:function.")
    return list(dict.fromkeys(texts))


@contextlib.contextmanager
def show_progress(total: float) -> Iterator[Callable[[str, float], None]]:
    """Yields `update_progress(text, advance)`. A terminal gets a bar, and a log a line for each advance."""
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    start = time.monotonic()
    completed = 0.0
    estimated_end = None
    columns = (
        rich.progress.BarColumn(20),
        rich.progress.TaskProgressColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
    )
    with rich.progress.Progress(
        *columns, console=console, refresh_per_second=1, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("starting", total=total)

        def update_progress(text: str, advance: float) -> None:
            nonlocal completed, estimated_end
            now = time.monotonic()
            if advance:
                completed += advance
                estimated_end = start + (now - start) * total / completed
            remaining = "" if estimated_end is None else f"{math.ceil(max(estimated_end - now, 0) / 60)} min left  "
            bar.update(task, completed=completed, description=remaining + text)
            if advance and not console.is_terminal:
                print(f"{completed / total:4.0%}  {remaining}{text}", file=sys.stderr, flush=True)

        yield update_progress
