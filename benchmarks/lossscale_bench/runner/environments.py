"""Cached virtual environments, one for each release that is compared, all on one interpreter."""

import contextlib
import hashlib
import json
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from lossscale_bench import files
from lossscale_bench.errors import UsageError
from lossscale_bench.runner import installers, resolution
from lossscale_bench.runner.installers import InstallError
from lossscale_bench.runner.resolution import EnvironmentSpec, Pins
from lossscale_bench.store import run_directory

# Those on which a worker runs, in order of preference.
PYTHON_VERSIONS = ("3.14", "3.13", "3.12", "3.11")
_MARKER = "environment.json"

# By label, each environment's interpreter, or the reason why there is none.
Installations = dict[str, str | InstallError]


class _Lock(NamedTuple):
    """The base interpreter of a set of releases, and by label the packages of each."""

    base_python: str
    pins: dict[str, Pins]


def get_cache_directory() -> Path:
    return installers.get_cache_directory() / "environments"


def ensure_environments(specs: Sequence[EnvironmentSpec], preferred_python: str = sys.executable) -> Installations:
    """Installs `specs` on one interpreter, with equal versions of the packages that none names, where those fit.

    The interpreter is `preferred_python` if every spec has wheels for it. A repeated call uses the cached environments,
    and needs no index. Raises `UsageError` if no Python version fits all specs that can be installed.
    """
    lock_path = get_cache_directory() / "locks" / f"{_hash_json([specs, preferred_python])}.json"
    get_cache_directory().mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(get_cache_directory() / ".lock"):
        if lock_path.exists():
            lock = _Lock(*json.loads(lock_path.read_bytes()))
            if all(_is_cached(_get_directory(spec, lock.base_python, lock.pins[spec.label])) for spec in specs):
                # A requirement that is a path or a branch may no longer fit the locked versions.
                with contextlib.suppress(InstallError):
                    return {spec.label: _install(spec, lock.base_python, lock.pins[spec.label]) for spec in specs}
        lock, installations = _resolve_and_install(specs, preferred_python)
        if len(lock.pins) == len(specs):
            files.write_text(lock_path, json.dumps(lock))
        return installations


def ensure_environment(spec: EnvironmentSpec) -> str:
    """Returns the interpreter of one environment, or raises `InstallError`."""
    installation = ensure_environments([spec])[spec.label]
    if isinstance(installation, InstallError):
        raise installation
    return installation


def _resolve_and_install(specs: Sequence[EnvironmentSpec], preferred_python: str) -> tuple[_Lock, Installations]:
    resolvers = {spec.label: resolution.Resolver(spec) for spec in specs}
    preferred_version = installers.query_python_version(preferred_python)
    resolutions: dict[str, dict[str, Pins]] = {}  # By Python version, then by label.
    errors: dict[str, list[InstallError]] = {label: [] for label in resolvers}
    for version in dict.fromkeys([preferred_version, *PYTHON_VERSIONS]):
        resolutions[version] = {}
        for label, resolver in resolvers.items():
            try:
                resolutions[version][label] = resolver.resolve(version)
            except InstallError as error:
                errors[label].append(error)
        if len(resolutions[preferred_version]) == len(specs):
            break
    resolvable = [label for label in resolvers if len(errors[label]) < len(resolutions)]
    # A missing wheel is the cause only if no Python version gives another.
    installations: Installations = {
        label: min(errors[label], key=lambda error: "ABI tag" in str(error))
        for label in resolvers
        if label not in resolvable
    }
    if not resolvable:
        return _Lock(preferred_python, {}), installations
    versions = _list_common_versions(resolutions, resolvable)
    try:
        version, base_python = _obtain_interpreter(versions, {preferred_version: preferred_python})
    except InstallError as error:
        return _Lock(preferred_python, {}), installations | dict.fromkeys(resolvable, error)
    lock = _Lock(base_python, {})
    common_pins = resolution.choose_common_pins(specs, list(resolutions[version].values()))
    for label, own_pins in resolutions[version].items():
        print(f"Preparing {label} on Python {version}", file=sys.stderr)
        try:
            candidates = [resolvers[label].resolve(version, common_pins), own_pins]
            installations[label], lock.pins[label] = _install_first(resolvers[label].spec, base_python, *candidates)
        except InstallError as error:
            installations[label] = error
    return lock, installations


def _list_common_versions(resolutions: dict[str, dict[str, Pins]], labels: Sequence[str]) -> list[str]:
    if versions := [version for version, by_label in resolutions.items() if len(by_label) == len(labels)]:
        return versions
    supported = [f"{label} on {', '.join(v for v in resolutions if label in resolutions[v])}" for label in labels]
    raise UsageError(
        f"No one Python version fits all releases: they install only as {'; '.join(supported)}. Compare each with a "
        "release in between, or name interpreters of your own with --python."
    )


def _obtain_interpreter(versions: Sequence[str], known: dict[str, str]) -> tuple[str, str]:
    """Returns the first of `versions` that the host has, or else the first that can be installed, and its path."""
    for version in versions:
        if python := known.get(version) or installers.find_interpreter(version):
            return version, python
    for version in versions[:-1]:
        with contextlib.suppress(InstallError):
            return version, installers.install_interpreter(version)
    return versions[-1], installers.install_interpreter(versions[-1])


def _install_first(spec: EnvironmentSpec, base_python: str, aligned_pins: Pins, own_pins: Pins) -> tuple[str, Pins]:
    """Falls back on `own_pins` if another release's versions fail, which a missing lower bound can cause."""
    if aligned_pins != own_pins:
        try:
            return _install(spec, base_python, aligned_pins), aligned_pins
        except InstallError as error:
            print(f"{spec.label} keeps its own packages, since with the others' versions {error}", file=sys.stderr)
    return _install(spec, base_python, own_pins), own_pins


def _install(spec: EnvironmentSpec, base_python: str, pins: Pins) -> str:
    """Returns the environment's interpreter. It is cached only once TensorFlow has been imported in it."""
    directory = _get_directory(spec, base_python, pins)
    python = str(directory / "bin" / "python")
    is_cached = _is_cached(directory)
    # A path or a branch can change under the same name, so uv checks those again.
    if is_cached and not any("/" in requirement for requirement in spec.requirements):
        return python
    arguments = ["pip", "install", "--quiet", "--python", python, "--constraints=-"]
    requirements = ["--", *spec.requirements, *resolution.WORKLOAD_REQUIREMENTS]
    if is_cached:  # uv fetches and builds everything before it changes an environment, so a failure leaves it intact.
        installers.run_uv(*arguments, "--refresh", *requirements, stdin=resolution.format_pins(pins))
    try:
        if not is_cached:
            shutil.rmtree(directory, ignore_errors=True)
            installers.run_uv("venv", "--quiet", "--python", base_python, str(directory))
            installers.run_uv(*arguments, *requirements, stdin=resolution.format_pins(pins))
        if "keras" in pins or resolution.get_tensorflow_version(pins):
            _check_imports(python)
        files.write_text(directory / _MARKER, json.dumps(spec._asdict()))
    except BaseException:
        shutil.rmtree(directory, ignore_errors=True)
        raise
    return python


def _check_imports(python: str) -> None:
    """This also writes the bytecode that workers need, in less time than compiling all of it would take."""
    environment = {**os.environ, "KERAS_BACKEND": "tensorflow", "TF_CPP_MIN_LOG_LEVEL": "3"}
    source = "import sys; sys.tracebacklimit = 0; import tensorflow, keras"
    try:
        installers.run_program(python, "-I", "-c", source, environment=environment)
    except InstallError as error:
        raise InstallError(f"`import tensorflow, keras` fails: {error}") from error


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def _get_directory(spec: EnvironmentSpec, base_python: str, pins: Pins) -> Path:
    key = _hash_json([spec.requirements, os.path.realpath(base_python), pins])
    return get_cache_directory() / f"{run_directory.make_slug(spec.label)}-{key}"


def _is_cached(directory: Path) -> bool:
    return (directory / _MARKER).exists() and (directory / "bin" / "python").exists()


def list_cached() -> dict[Path, EnvironmentSpec]:
    return {
        marker.parent: EnvironmentSpec(**json.loads(marker.read_bytes()))
        for marker in sorted(get_cache_directory().glob(f"*/{_MARKER}"))
    }


def remove_environments(label: str) -> list[Path]:
    """Removes the environments with this `label`, or with "all" every one, and returns their directories."""
    directories = [directory for directory, spec in list_cached().items() if label in ("all", spec.label)]
    if not directories and label != "all":
        raise UsageError(f"No cached environment is labelled {label!r}. --list_environments shows them.")
    for directory in directories:
        shutil.rmtree(directory)
    return directories
