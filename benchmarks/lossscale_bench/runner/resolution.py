"""Resolves the requirements of several releases together, so that they differ only in what they name."""

import contextlib
import dataclasses
import datetime
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name
from packaging.version import Version

from lossscale_bench.runner import installers
from lossscale_bench.runner.installers import InstallError

# By package name, the version of each package that comes from an index.
Pins = dict[str, str]

WORKLOAD_REQUIREMENTS = ("scikit-learn", "pillow")
_TENSORFLOW_PACKAGES = ("tensorflow", "tensorflow-cpu", "tf-nightly", "tf-nightly-cpu")
# A Python version for which one of these has only a source distribution counts as unsupported.
_COMPILED_PACKAGES = ("grpcio", "h5py", "ml-dtypes", "numpy", "optree", "pillow", "scikit-learn", "scipy")
# Before TensorFlow 2.12, the first release with a wheel for Python 3.11.
_EARLIEST_DATE = datetime.date(2023, 1, 1)


class EnvironmentSpec(NamedTuple):
    label: str
    requirements: tuple[str, ...]
    dated: str | None = None  # A TensorFlow version. No package published after that release is installed.


def get_tensorflow_version(pins: Pins) -> Version | None:
    return next((Version(pins[name]) for name in _TENSORFLOW_PACKAGES if name in pins), None)


def format_pins(pins: Pins) -> str:
    return "".join(f"{name}=={version}\n" for name, version in pins.items())


@dataclasses.dataclass
class Resolver:
    """Resolves one spec for any Python version. It needs no interpreter of that version."""

    spec: EnvironmentSpec
    _date_options: list[str] | None = None

    def resolve(self, python_version: str, preferred: Pins | None = None) -> Pins:
        """Returns the newest versions that fit, except where a `preferred` one fits. Raises `InstallError`.

        TensorFlow's metadata allows versions of NumPy with which it cannot be imported, so NumPy is limited unless the
        requirements exclude that.
        """
        pins = self._compile(python_version, preferred or {})
        tensorflow = get_tensorflow_version(pins)
        if tensorflow is None or "numpy" not in pins:
            return pins
        limit = Version("2" if tensorflow < Version("2.18.dev0") else "2.6")
        if Version(pins["numpy"]) >= limit:
            # With TensorFlow pinned, the limit cannot select an older release of it.
            same_tensorflow = format_pins({name: pins[name] for name in _TENSORFLOW_PACKAGES if name in pins})
            with contextlib.suppress(InstallError):
                return self._compile(python_version, preferred or {}, f"{same_tensorflow}numpy<{limit}\n")
        return pins

    def _compile(self, python_version: str, preferred: Pins, constraints: str = "") -> Pins:
        options = [*self._get_date_options(), *(f"--only-binary={name}" for name in _COMPILED_PACKAGES)]
        with tempfile.TemporaryDirectory(prefix="lossscale-") as scratch:
            output_path = Path(scratch, "requirements.txt")
            output_path.write_text(format_pins(preferred))  # uv keeps the versions in an existing output file.
            constraints_path = Path(scratch, "constraints.txt")
            constraints_path.write_text(constraints)
            options += [f"--output-file={output_path}", f"--constraints={constraints_path}"]
            requirements = [*self.spec.requirements, *WORKLOAD_REQUIREMENTS]
            _run_compile(requirements, f"--python-version={python_version}", *options)
            return _parse_pins(output_path.read_text())

    def _get_date_options(self) -> list[str]:
        if self.spec.dated is None:
            return []
        if self._date_options is None:
            cutoff = _find_release_date(self.spec.dated) + datetime.timedelta(days=1)
            # tf-keras may be published days after its TensorFlow.
            self._date_options = [f"--exclude-newer={cutoff}", "--exclude-newer-package=tf-keras=2100-01-01"]
        return self._date_options


def choose_common_pins(specs: Sequence[EnvironmentSpec], resolutions: Sequence[Pins]) -> Pins:
    """Returns the version that all `specs` should prefer for each package that none of them names.

    That is the oldest among `resolutions`, since packages declare their lower bounds, but often no upper bounds.
    """
    named = {canonicalize_name(re.split(r"[^\w.-]", text)[0]) for spec in specs for text in spec.requirements}
    if any(spec.dated for spec in specs):
        named.add(canonicalize_name("keras"))  # Keras's built-in wrapper is part of what a dated release measures.
    names = sorted({name for pins in resolutions for name in pins} - named - set(_TENSORFLOW_PACKAGES))
    return {name: min((pins[name] for pins in resolutions if name in pins), key=Version) for name in names}


def _run_compile(requirements: Sequence[str], *options: str) -> str:
    arguments = ["pip", "compile", "-", "--no-header", "--no-annotate", "--python", sys.executable, *options]
    return installers.run_uv(*arguments, stdin="\n".join(requirements))


def _parse_pins(text: str) -> Pins:
    return dict(re.findall(r"^([\w.-]+)==([^\s;]+)", text, re.MULTILINE))


def _find_release_date(version: str) -> datetime.date:
    """Returns the first day on which the index offered TensorFlow `version`, by binary search over uv's cutoff date."""
    options = ["--no-deps", "--universal", "--python-version=3.11"]
    requirement = format_pins(_parse_pins(_run_compile([f"tensorflow=={version}"], *options)))
    low = _EARLIEST_DATE
    high = datetime.date.today() + datetime.timedelta(days=1)
    while (high - low).days > 1:
        middle = low + (high - low) // 2
        try:
            _run_compile([requirement], *options, f"--exclude-newer={middle}")
            high = middle
        except InstallError as error:
            if "No solution found" not in str(error):  # A network error says nothing about the date.
                raise
            low = middle
    return high
