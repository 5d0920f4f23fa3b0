"""Saves the whole compiled step of each optimizer, and replays it with JAX: checks its values, then times it.

Example: tools/bazel run //benchmarks/replay -- --out=replay

Exits 1 if a value is wrong. The directory also gets run.py, which replays it on any host with JAX and SciPy.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from lossscale_bench import protocol
from lossscale_bench.errors import UsageError
from lossscale_bench.runner import environments, host, mock_cuda, process
from replay.job import SaveJob
from replay.programs import PROGRAMS

_SAVE_TIMEOUT = 1800


def save_programs(output_directory: Path, names: list[str]) -> None:
    """Runs under the mock CUDA driver, since TensorFlow lowers a step for the device that it sees."""
    variables = mock_cuda.get_environment(1)
    variables["PYTHONPATH"] = os.pathsep.join(map(str, Path(__file__).absolute().parents[1:3]))
    for event in process.stream_events(
        SaveJob(str(output_directory), names), timeout=_SAVE_TIMEOUT, environment=variables
    ):
        if isinstance(event, protocol.Started):
            print(f"Saving {event.name}", file=sys.stderr)
    for name in ("run.py", "checks.py"):
        shutil.copyfile(Path(__file__).with_name(name), output_directory / name)


def replay_programs(output_directory: Path, python: str | None, processes: int) -> int:
    python = python or environments.ensure_environment(
        environments.EnvironmentSpec("jax", ("jax[cuda12]" if host.list_usable_gpus() else "jax",))
    )
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONSAFEPATH"}
    return subprocess.run(
        [python, output_directory / "run.py", output_directory, output_directory / "replay.json", str(processes)],
        env=variables,
    ).returncode


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("replay", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="A new directory for the steps and for replay.json.")
    parser.add_argument("--programs", default=",".join(PROGRAMS), help="Which to replay. Default: %(default)s.")
    parser.add_argument("--python", help="An interpreter with JAX and SciPy. Default: one that uv installs.")
    parser.add_argument("--processes", type=int, default=5, help="Samples of each time. Default: %(default)s.")
    parser.add_argument("--save_only", action="store_true", help="Replay nothing here.")
    flags = parser.parse_args(arguments)
    output_directory = flags.out.expanduser().absolute()
    names = flags.programs.split(",")
    if unknown := set(names) - set(PROGRAMS):
        parser.error(f"--programs cannot be {unknown.pop()!r}. Valid values: {', '.join(PROGRAMS)}.")
    if flags.processes < 2:
        parser.error("--processes must be 2 or more, for an interval.")
    if flags.python and not shutil.which(flags.python):
        parser.error(f"--python={flags.python} is not a program.")
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        if any(output_directory.iterdir()):
            parser.error(f"{output_directory} is not empty, and results are never overwritten. Its run.py replays it.")
        save_programs(output_directory, names)
        return 0 if flags.save_only else replay_programs(output_directory, flags.python, flags.processes)
    except (UsageError, OSError, process.WorkerError, environments.InstallError) as error:
        parser.exit(2, f"replay: {error}\n")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
