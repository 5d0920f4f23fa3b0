"""Replays the steps that `save.py` saved, with JAX alone: checks their values, then times them.

Usage: run.py DIRECTORY RESULT.json [PROCESSES]. Exits 1 if a value is wrong. This is JAX's XLA, not TensorFlow's.
"""

import concurrent.futures
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path
from typing import Any

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The timing processes share the GPU with this one.

import checks
import jax
import numpy as np
from jax._src.lib import xla_client  # JAX has no public name for a list of devices.
from jax.extend import backend
from scipy import stats

REPETITION_COUNT = 7
REPETITION_SECONDS = 0.1


def load_executable(path: Path) -> Any:
    """Compiles the program at `path` once, and caches it for all processes."""
    client = backend.get_backend()
    device = jax.devices()[0]
    devices = xla_client.DeviceList((device,))
    options = backend.get_compile_options(1, 1)
    compiled = path.with_suffix(f".{jax.__version__}.{device.device_kind.replace('/', ' ')}.compiled")
    if not compiled.exists():
        executable = client.compile_and_load(json.loads(path.read_text())["stablehlo"], devices, options)
        compiled.write_bytes(client.serialize_executable(executable))
    return client.deserialize_executable(compiled.read_bytes(), devices, options)


def load_programs(directory: Path, name: str) -> dict[str, checks.Program]:
    paths = {each: directory / f"{name}.{each}.json" for each in checks.IMPLEMENTATIONS}
    return {
        each: checks.Program(json.loads(path.read_text()), load_executable(path).execute, jax.device_put)
        for each, path in paths.items()
    }


def measure_sample(directory: Path, name: str) -> dict[str, float]:
    """Returns each program's median step time, interleaved. A repetition with a skipped step is discarded."""
    programs = load_programs(directory, name)
    seconds = {each: list[float]() for each in checks.IMPLEMENTATIONS}
    for program in programs.values():
        program.run_steps(checks.WARM_UP_STEPS)
    step_count = checks.WARM_UP_STEPS
    for _ in range(REPETITION_COUNT + 1):
        for each, program in programs.items():
            applied_before = program.count_applied_steps()
            start = time.perf_counter()
            program.run_steps(step_count)
            step_seconds = (time.perf_counter() - start) / step_count
            if program.count_applied_steps() == applied_before + step_count:
                seconds[each].append(step_seconds)
        step_count = max(5, round(REPETITION_SECONDS / step_seconds))
    return {each: float(np.median(times[1:])) for each, times in seconds.items()}


def estimate_change(samples: list[dict[str, float]], name: str, base: str) -> list[float]:
    """Returns the mean relative change from `base` to `name`, and its 95% interval across processes."""
    logs = np.log([each[name] / each[base] for each in samples])
    half_width = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    return [round(float(np.expm1(logs.mean() + sign * half_width)), 4) for sign in (0, -1, 1)]


def main(directory: Path, output: Path, processes: int) -> int:
    results: dict[str, Any] = {}
    if not (paths := sorted(directory.glob("*.*.json"))):
        sys.exit(f"{directory} holds no saved steps.")
    with concurrent.futures.ThreadPoolExecutor(4) as threads:  # Compiling takes the most time.
        list(threads.map(lambda path: bool(load_executable(path)), paths))
    for name in sorted({path.name.partition(".")[0] for path in paths}):
        programs = load_programs(directory, name)
        values = checks.check_programs(programs)
        note = programs["bare"].note
        del programs
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            samples = pool.starmap(measure_sample, [(directory, name)] * processes, chunksize=1)
        pairs = (("stock", "bare"), ("lossscale", "bare"), ("lossscale", "stock"))
        changes = {f"{one} against {base}": estimate_change(samples, one, base) for one, base in pairs}
        results[name] = {"note": note, "values": values, "change": changes, "seconds": samples}
        print(name, json.dumps(results[name]), flush=True)
        label = f"a replay with JAX {jax.__version__} on {jax.devices()[0].device_kind}, not a TensorFlow run"
        output.write_text(json.dumps({"measured": label, "programs": results}, indent=1) + "\n")
    print(f"This was {label}.")
    if failed_names := [name for name, each in results.items() if not each["values"]["right"]]:
        print(f"Wrong values in {', '.join(failed_names)}.", file=sys.stderr)
    return int(bool(failed_names))


jax.config.update("jax_enable_x64", True)
if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 5))
