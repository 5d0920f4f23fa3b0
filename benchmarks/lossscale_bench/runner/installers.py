"""Runs uv and conda, and finds or installs Python interpreters with them."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import uv


class InstallError(Exception):
    """A release or an interpreter cannot be resolved, installed or imported."""


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lossscale")


def run_program(*command: str, stdin: str = "", environment: Mapping[str, str] | None = None) -> str:
    """Returns the standard output, or raises `InstallError` with the end of the standard error."""
    process = subprocess.run(command, input=stdin, capture_output=True, errors="backslashreplace", env=environment)
    if process.returncode:
        raise InstallError(" ".join(process.stderr.split())[-600:] or f"{command[0]} exited {process.returncode}")
    return process.stdout


def run_uv(*arguments: str, stdin: str = "") -> str:
    return run_program(uv.find_uv_bin(), "--no-config", "--color=never", *arguments, stdin=stdin)


def install_into(target: Path, *arguments: str) -> None:
    try:
        run_uv("pip", "install", "--quiet", "--target", str(target), *arguments)
    except InstallError:
        shutil.rmtree(target, ignore_errors=True)
        raise


def query_python_version(python: str) -> str:
    """Returns the major and minor version of the interpreter `python`, such as "3.13"."""
    return run_program(python, "-I", "-c", "import sys; print('%d.%d' % sys.version_info[:2])").strip()


def find_interpreter(version: str) -> str | None:
    """Returns an interpreter of `version` from the cache or the host, or None."""
    prefix = _get_interpreter_prefix(version)
    if (prefix / ".ready").exists():
        return str(prefix / "bin" / f"python{version}")
    with contextlib.suppress(InstallError):
        return run_uv("python", "find", "--system", "--no-project", version).strip()
    return None


def install_interpreter(version: str) -> str:
    """Installs Python `version` into the cache, from conda-forge if a conda client is on PATH, or else with uv."""
    prefix = _get_interpreter_prefix(version)
    print(f"Installing Python {version} into {prefix}", file=sys.stderr)
    errors = []
    for install in (_install_with_conda, _install_with_uv):
        shutil.rmtree(prefix, ignore_errors=True)
        try:
            install(version, prefix)
        except InstallError as error:
            errors.append(str(error))
        else:
            (prefix / ".ready").touch()
            return str(prefix / "bin" / f"python{version}")
    shutil.rmtree(prefix, ignore_errors=True)
    raise InstallError(
        f"it needs Python {version}, which cannot be installed from conda-forge ({errors[0]}) or with uv "
        f"({errors[1]}). Put python{version} or micromamba on PATH"
    )


def _get_interpreter_prefix(version: str) -> Path:
    """The directory that tools/python3 also installs into."""
    return get_cache_directory() / f"python-{version}"


def _install_with_conda(version: str, prefix: Path) -> None:
    conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if conda is None:
        raise InstallError("micromamba, mamba and conda are not on PATH")
    # TensorFlow has no wheel for a free-threaded build.
    packages = [f"python={version}", f"python_abi=*=*_cp{version.replace('.', '')}"]
    run_program(conda, "create", "-q", "-y", "-p", str(prefix), "--override-channels", "-c", "conda-forge", *packages)


def _install_with_uv(version: str, prefix: Path) -> None:
    command = [uv.find_uv_bin(), "--no-config", "python", "install", "--quiet", "--install-dir", str(prefix), version]
    run_program(*command, environment={**os.environ, "UV_PYTHON_BIN_DIR": str(prefix / "bin")})
