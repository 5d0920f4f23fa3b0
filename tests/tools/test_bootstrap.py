"""`tools/bazel` on a machine with no Bazel, and `tools/python3` on one without the Python that it needs."""

import hashlib
import http.server
import os
import shutil
import subprocess
import sys
import threading

import pytest

from tests.support.run_factory import ROOT

PROGRAM = b'#!/bin/sh\nprintf "<%s>" "$@"\n'

VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
LINK_INTERPRETER = f'mkdir -p "$prefix/bin" && ln -s "{os.path.realpath(sys.executable)}" "$prefix/bin/python{VERSION}"'
INSTALLERS = {
    "micromamba": f'prefix="$5"; [ "$9" = python={VERSION} ] && {LINK_INTERPRETER}',
    "uv": f'prefix="$5"; [ "$6" = {VERSION} ] && {LINK_INTERPRETER}',
}


def write_executable(path, command):
    path.write_text(f"#!/bin/sh\n{command}\n")
    path.chmod(0o755)


@pytest.mark.parametrize("served, works", [(PROGRAM, True), (PROGRAM + b"# changed", False)], ids=["intact", "changed"])
def test_download_is_verified(tmp_path, served, works):
    class Mirror(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path.startswith("/1.2.3/bazel-1.2.3-") else 404)
            self.end_headers()
            self.wfile.write(
                f"{hashlib.sha256(PROGRAM).hexdigest()}  bazel".encode() if self.path.endswith(".sha256") else served
            )

    (tmp_path / "tools").mkdir()
    (tmp_path / ".bazelversion").write_text("1.2.3\n")
    script = shutil.copy(ROOT / "tools/bazel", tmp_path / "tools")
    write_executable(tmp_path / "tools/python3", f'exec "{sys.executable}" "$@"')
    with http.server.HTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {
            "LOSSSCALE_BAZEL_HOME": str(tmp_path),
            "LOSSSCALE_BAZEL_MIRROR": f"http://127.0.0.1:{server.server_port}",
            "BAZEL_REAL": "",
        }
        done = subprocess.run(
            [script, "run", "my run"], env={**os.environ, **variables}, capture_output=True, text=True
        )
        server.shutdown()
    assert (done.stdout, "does not match" in done.stderr) == ("<run><my run>" if works else "", not works)
    assert (tmp_path / "bazel-1.2.3").exists() == works


@pytest.fixture
def run_python3(tmp_path):
    """Runs a copy of tools/python3 with a PATH whose `python3` is another version. `programs` are added to it."""
    for name in ("tools", "bin"):
        (tmp_path / name).mkdir()
    (tmp_path / ".python-version").write_text(f"{VERSION}\n")
    script = shutil.copy(ROOT / "tools/python3", tmp_path / "tools")
    for name in ("bash", "dirname", "ln", "mkdir", "rm", "touch"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    write_executable(tmp_path / "bin/python3", "exit 1")

    def run(**programs):
        for name, command in programs.items():
            write_executable(tmp_path / "bin" / name, command)
        variables = {"PATH": str(tmp_path / "bin"), "XDG_CACHE_HOME": str(tmp_path / "my cache")}
        return subprocess.run([script, "-c", "print(6 * 7)"], env=variables, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("installer", INSTALLERS)
def test_missing_python_is_installed_once(run_python3, installer):
    first = run_python3(**{installer: INSTALLERS[installer]})
    assert (first.stdout, f"Installing Python {VERSION}" in first.stderr) == ("42\n", True)
    second = run_python3(**{installer: "exit 1"})
    assert (second.stdout, second.stderr) == ("42\n", "")


def test_uv_is_used_when_conda_fails(run_python3):
    assert run_python3(micromamba="exit 1", uv=INSTALLERS["uv"]).stdout == "42\n"


def test_python_on_path_is_used(run_python3):
    result = run_python3(**{f"python{VERSION}": f'exec "{sys.executable}" "$@"'})
    assert (result.stdout, result.stderr) == ("42\n", "")


def test_failed_installation_names_the_version(run_python3):
    result = run_python3(uv="exit 1")
    assert (result.returncode, result.stdout) == (1, "")
    assert f"Cannot install Python {VERSION}" in result.stderr
