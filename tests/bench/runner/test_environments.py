"""Resolving and installing releases with the real uv, from a directory of tiny wheels."""

import datetime
import os
import subprocess
import sys
import zipfile

import pytest

from lossscale_bench.cli import release_targets
from lossscale_bench.errors import UsageError
from lossscale_bench.runner import environments, installers, resolution
from lossscale_bench.runner.installers import InstallError
from lossscale_bench.runner.resolution import EnvironmentSpec
from tests.support.run_factory import run_cli

OWN_VERSION = f"3.{sys.version_info.minor}"
OLDER, NEWER = [version for version in ("3.11", "3.12", "3.13") if version != OWN_VERSION][:2]


@pytest.fixture
def add_wheel(tmp_path, monkeypatch):
    """Returns a function that publishes a wheel. Keras, NumPy and the workloads' packages are already published."""
    directory = tmp_path / "my wheels"
    directory.mkdir()
    (tmp_path / "index").symlink_to(directory)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_FIND_LINKS", str(tmp_path / "index"))

    def write_wheel(name, version, *requirements, source="", python=None):
        tag = "cp{0}-cp{0}-linux_{1}".format(python.replace(".", ""), os.uname().machine) if python else "py3-none-any"
        path = directory / f"{name}-{version}-{tag}.whl"
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        metadata += "".join(f"Requires-Dist: {requirement}\n" for requirement in requirements)
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(f"{name}.py", f"__version__ = {version!r}\n{source}")
            archive.writestr(f"{name}-{version}.dist-info/METADATA", metadata)
            archive.writestr(
                f"{name}-{version}.dist-info/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n"
            )
            archive.writestr(f"{name}-{version}.dist-info/RECORD", "")
        return path

    for name, versions in {"numpy": "1.26 2.5 2.6", "keras": "3.6 3.16", "scikit_learn": "1", "pillow": "1"}.items():
        for version in versions.split():
            write_wheel(name, version)
    return write_wheel


def install_specs(*texts):
    return environments.ensure_environments([release_targets.parse_spec(text) for text in texts])


def query_versions(python, *names):
    source = f"print(*(__import__(name).__version__ for name in {names!r}))"
    return subprocess.run([python, "-I", "-c", source], capture_output=True, text=True, check=True).stdout.split()


@pytest.mark.parametrize("tensorflow, expected", [("2.14.1", "1.26"), ("2.22.1", "2.5")])
def test_numpy_is_one_that_tensorflow_can_import(add_wheel, tensorflow, expected):
    add_wheel("tensorflow", tensorflow, "numpy", "keras")
    assert query_versions(install_specs("a=keras")["a"], "numpy") == [expected]


def test_only_named_or_incompatible_packages_differ_and_the_cache_needs_no_index(add_wheel, monkeypatch):
    for version in "123":
        add_wheel("wrapt", version)
        add_wheel("protobuf", version)
    add_wheel("tensorflow", "2.21.0", "numpy", "keras", "wrapt<3", "protobuf<2")
    add_wheel("tensorflow", "2.22.1", "numpy", "keras", "wrapt", "protobuf>=3")
    specs = ["old=tensorflow==2.21.0 keras==3.6", "new=tensorflow"]
    installed = install_specs(*specs)
    names = ("tensorflow", "keras", "wrapt", "protobuf")
    assert query_versions(installed["old"], *names) == ["2.21.0", "3.6", "2", "1"]
    assert query_versions(installed["new"], *names) == ["2.22.1", "3.16", "2", "3"]
    monkeypatch.delenv("UV_FIND_LINKS")
    assert install_specs(*specs) == installed


def test_failed_import_is_reported_and_not_cached(add_wheel):
    add_wheel("tensorflow", "2.21.0", "keras", source="raise ImportError('numpy.dtype size changed')")
    add_wheel("tensorflow", "2.22.1", "keras")
    installed = install_specs("old=tensorflow==2.21.0", "new=tensorflow==2.22.1")
    assert isinstance(installed["old"], InstallError)
    assert "ImportError: numpy.dtype size changed" in str(installed["old"])
    assert [path.name[:3] for path in environments.get_cache_directory().glob("*-*")] == ["new"]


def test_release_keeps_its_own_packages_if_the_common_ones_break_it(add_wheel):
    add_wheel("wrapt", "1")
    add_wheel("wrapt", "2", source="feature = 1")
    add_wheel("tensorflow", "2.21.0", "keras", "wrapt<2")
    add_wheel("tensorflow", "2.22.1", "keras", "wrapt", source="from wrapt import feature")
    assert query_versions(install_specs("old=tensorflow==2.21.0", "new=tensorflow")["new"], "wrapt") == ["2"]


def test_all_releases_get_the_interpreter_that_all_have_wheels_for(add_wheel, monkeypatch):
    add_wheel("tensorflow", "2.21.0", python=OLDER)
    add_wheel("tensorflow", "2.22.1")
    add_wheel("tensorflow", "2.23.0", python=NEWER)
    monkeypatch.setattr(installers, "find_interpreter", lambda version: None)
    monkeypatch.setattr(installers, "install_interpreter", lambda version: f"python{version}")
    monkeypatch.setattr(environments, "_install", lambda spec, base_python, pins: base_python)
    installed = install_specs("a=tensorflow==2.21.0", "b=tensorflow==2.22.1", "missing=tensorflow==9")
    assert installed["a"] == installed["b"] == f"python{OLDER}"
    assert "tensorflow" in str(installed["missing"])
    with pytest.raises(UsageError, match=f"a on {OLDER}; c on {NEWER}"):
        install_specs("a=tensorflow==2.21.0", "c=tensorflow==2.23.0")


def test_missing_interpreter_comes_from_conda_forge_or_the_error_names_it(add_wheel, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    with pytest.raises(InstallError, match=r"needs Python 3\.12, which cannot be installed from conda-forge"):
        installers.install_interpreter("3.12")
    (tmp_path / "micromamba").write_text('#!/bin/sh\n/bin/mkdir -p "$5" && echo "$@" > "$5/arguments"\n')
    (tmp_path / "micromamba").chmod(0o755)
    prefix = tmp_path / "cache/lossscale/python-3.12"
    assert installers.install_interpreter("3.12") == installers.find_interpreter("3.12") == f"{prefix}/bin/python3.12"
    assert "-c conda-forge python=3.12" in (prefix / "arguments").read_text()


def test_dated_release_gets_no_package_newer_than_the_next_day(monkeypatch):
    cutoffs = []

    def run_uv(*arguments, stdin=""):
        cutoff = next((each.partition("=")[2] for each in arguments if each.startswith("--exclude-newer=")), "9999")
        if cutoff < str(datetime.date(2023, 11, 14)):
            raise InstallError("No solution found")
        if "--no-deps" not in arguments:
            cutoffs.append((cutoff, stdin.split()[:2]))
        return "tensorflow==2.14.1\n"

    monkeypatch.setattr(installers, "run_uv", run_uv)
    resolution.Resolver(release_targets.make_tensorflow_spec("2.14", cuda=True, tf_keras=True, is_dated=True)).resolve(
        "3.11"
    )
    assert cutoffs == [("2023-11-15", ["tensorflow[and-cuda]==2.14.*", "tf-keras==2.14.*"])]


def test_dated_releases_keep_their_own_keras():
    specs = [EnvironmentSpec(version, (f"tensorflow=={version}",), version) for version in ("2.19", "2.22")]
    resolutions = [{"keras": "3.9", "h5py": "3.9"}, {"keras": "3.16", "h5py": "3.14"}]
    assert resolution.choose_common_pins(specs, resolutions) == {"h5py": "3.9"}


def test_failed_refresh_keeps_the_environment_until_it_is_removed(add_wheel, capsys):
    add_wheel("tensorflow", "2.22.1", "keras")
    wheel = add_wheel("mine", "1")
    spec = release_targets.parse_spec(f"mine='{wheel}'")
    python = environments.ensure_environment(spec)
    wheel.write_text("truncated")
    with pytest.raises(InstallError, match="mine"):
        environments.ensure_environment(spec)
    assert query_versions(python, "mine") == ["1"]
    assert run_cli("releases", "--list_environments") == 0
    assert capsys.readouterr().out.startswith("mine\t")
    assert run_cli("releases", "--remove_environment=mine") == 0
    assert environments.list_cached() == {}
