"""The releases that `releases` compares: parsed from its flags, installed, and in order."""

import importlib.metadata
import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from absl import flags
from packaging.version import InvalidVersion, Version

from lossscale_bench.errors import UsageError
from lossscale_bench.runner import commits, environments, host
from lossscale_bench.runner.installers import InstallError
from lossscale_bench.runner.resolution import EnvironmentSpec


class ReleaseTarget(NamedTuple):
    label: str
    python: str = sys.executable
    overlay: Path | None = None
    error: str = ""  # Why it could not be installed.
    commit: str | None = None


def prepare_targets(values: flags.FlagValues, scratch: Path) -> list[ReleaseTarget]:
    """Validates every flag before it installs anything."""
    specs = _parse_specs(values)
    repository = commits.Repository(Path(values.repo).expanduser().absolute(), scratch)
    revisions = [revision.strip() for revision in values.commits]
    hashes = [repository.resolve_revision(revision) for revision in revisions]
    commit_labels = [
        commit[:12] if commit.startswith(revision) else f"{revision}-{commit[:7]}"
        for revision, commit in zip(revisions, hashes)
    ]
    prepared = [_parse_interpreter(index, path) for index, path in enumerate(values.python, 1)]
    labels = [*(spec.label for spec in specs), *commit_labels, *(target.label for target in prepared)]
    if not labels or len(set(labels)) < len(labels):
        raise UsageError(
            "Name each release once, with --tensorflow=A,B, --keras=A,B, --commits=A,B, --env=LABEL=REQUIREMENTS or "
            "--python=PATH."
        )
    if values.until_decided and len(labels) < 2:
        raise UsageError("--until_decided needs two releases or more to compare.")
    # Commits run on this interpreter, and --python on its own, so the environments use the same one if they can.
    targets = _install_specs(specs, prepared[0].python if prepared and not hashes else sys.executable)
    for label, commit in zip(commit_labels, hashes):
        print(f"Preparing {label}", file=sys.stderr)
        try:
            target = ReleaseTarget(label, overlay=repository.install_commit(commit, hashes[0]))
        except InstallError as error:
            target = _report_install_error(label, error)
        targets.append(target._replace(commit=commit[:12]))
    return targets + prepared


def _install_specs(specs: list[EnvironmentSpec], preferred_python: str) -> list[ReleaseTarget]:
    if not specs:
        return []
    try:
        installations = environments.ensure_environments(specs, preferred_python)
    except InstallError as error:
        raise UsageError(f"{preferred_python} is not a Python interpreter: {error}") from error
    targets = []
    for spec in specs:
        installation = installations[spec.label]
        if isinstance(installation, InstallError):
            targets.append(_report_install_error(spec.label, installation))
        else:
            targets.append(ReleaseTarget(spec.label, installation))
    return targets


def _report_install_error(label: str, error: InstallError) -> ReleaseTarget:
    print(f"lossscale: {label} cannot be installed: {error}", file=sys.stderr)
    return ReleaseTarget(label, error=str(error))


def _parse_interpreter(index: int, path: str) -> ReleaseTarget:
    if not (executable := shutil.which(Path(path).expanduser())):
        raise UsageError(f"--python={path} is not a program. Give the path of an environment's bin/python.")
    python = Path(executable).absolute()
    return ReleaseTarget(f"python{index}-{python.parent.parent.name}", str(python))


def _parse_specs(values: flags.FlagValues) -> list[EnvironmentSpec]:
    cuda = not values.stand_in_gpus and values.device_type != "CPU" and bool(host.list_usable_gpus())
    options = {"cuda": cuda, "tf_keras": "tf_keras_adam" in values.optimizer}
    versions = [version.strip() for version in values.tensorflow]
    if not values.keras:
        specs = [make_tensorflow_spec(version, is_dated=not values.latest_keras, **options) for version in versions]
    elif len(versions) > 1 or values.latest_keras:
        raise UsageError("--keras takes one --tensorflow at most, and no --latest_keras. For other mixes, use --env.")
    else:
        tensorflow = versions[0] if versions else _get_installed_tensorflow()
        specs = [make_keras_spec(version.strip(), tensorflow, **options) for version in values.keras]
    if not (values.env or values.python):
        specs.sort(key=lambda spec: Version(spec.label))
    return [*specs, *map(parse_spec, values.env)]


def _get_installed_tensorflow() -> str:
    for name in ("tensorflow", "tensorflow-cpu"):
        for distribution in importlib.metadata.distributions(name=name):
            return distribution.version
    raise UsageError("This Python has no release of TensorFlow for --keras to go with. Name one with --tensorflow.")


def _parse_version(flag: str, text: str) -> tuple[Version, str]:
    """Returns the version, and the specifier for `==`. Without a patch number, that matches the latest patch."""
    try:
        version = Version(text)
    except InvalidVersion as error:
        example = "3.12.0" if flag == "keras" else "2.19.1"
        raise UsageError(f"--{flag} takes versions such as {example}, got {text!r}.") from error
    return version, f"{version}.*" if len(version.release) < 3 and not version.is_prerelease else str(version)


def make_tensorflow_spec(text: str, *, cuda: bool, tf_keras: bool, is_dated: bool) -> EnvironmentSpec:
    version, specifier = _parse_version("tensorflow", text)
    requirements = [f"tensorflow{'[and-cuda]' if cuda else ''}=={specifier}"]
    if tf_keras:
        requirements.append(f"tf-keras=={version.major}.{version.minor}.*")
    return EnvironmentSpec(text, tuple(requirements), specifier if is_dated else None)


def make_keras_spec(text: str, tensorflow: str, *, cuda: bool, tf_keras: bool) -> EnvironmentSpec:
    version, specifier = _parse_version("keras", text)
    if version.major < 3:
        raise UsageError(
            f"--keras takes releases of Keras 3, got {text!r}. Keras 2 comes with --tensorflow=2.15 and earlier, and "
            "with --optimizer=tf_keras_adam."
        )
    base = make_tensorflow_spec(tensorflow, cuda=cuda, tf_keras=tf_keras, is_dated=False)
    return EnvironmentSpec(text, (*base.requirements, f"keras=={specifier}"))


def parse_spec(text: str) -> EnvironmentSpec:
    """Parses one value of --env."""
    label, _, requirements = text.partition("=")
    try:
        words = shlex.split(requirements)
    except ValueError as error:
        raise UsageError(f"--env {text!r} has unbalanced quotes.") from error
    if not label or not words or requirements.startswith("="):
        raise UsageError(f"--env takes LABEL=REQUIREMENTS, such as 'old=tensorflow==2.19.1 keras==3.9', got {text!r}.")
    if any(word.strip().startswith("-") or "\n" in word for word in words):
        raise UsageError(
            f"--env {text!r} holds an option. Give only requirements, and set uv's options through UV_* variables."
        )
    if not any(re.search(r"tensorflow|tf[-_]nightly", word, re.IGNORECASE) for word in words):
        words.append("tensorflow")
    return EnvironmentSpec(label, tuple(map(_convert_path_to_url, words)))


def _convert_path_to_url(requirement: str) -> str:
    """A URL does not depend on the working directory, and needs no quoting in a requirements file."""
    path, bracket, extras = requirement.partition("[")
    if ("/" in path or path.startswith(".") or path.endswith((".whl", ".tar.gz", ".zip"))) and Path(path).exists():
        return Path(path).resolve().as_uri() + bracket + extras
    return requirement
