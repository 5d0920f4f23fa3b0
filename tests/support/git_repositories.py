"""Git repositories of a tiny package, `planted`, which installs with no index."""

import subprocess

PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import pathlib, zipfile

def build_wheel(directory, *args, **kwargs):
    with zipfile.ZipFile(f"{directory}/planted-1-py3-none-any.whl", "w") as wheel:
        for path in pathlib.Path().glob("*/*.py"):
            wheel.write(path)
        wheel.writestr("planted-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: planted\\nVersion: 1\\n")
        wheel.writestr("planted-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr("planted-1.dist-info/RECORD", "")
    return "planted-1-py3-none-any.whl"
"""
BROKEN = "broken"
CASE = ["--device_type=CPU", "--devices=1", "--workload=scalars", "--size=2", "--mode=tf_function"]
CASE += ["--gradient_type=optimizer", "--loss_scaling=dynamic", "--rounds=5"]


def run_git(path, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    process = subprocess.run(["git", "-C", path, *identity, *arguments], check=True, capture_output=True, text=True)
    return process.stdout.strip()


def create_repository(path, *sources):
    """One commit for each source of `planted`, or for each `BROKEN` one that does not install. Gives the hashes."""
    (path / "planted").mkdir(parents=True)
    (path / "pyproject.toml").write_text(PYPROJECT)
    run_git(path, "init", "--quiet", "--initial-branch=main")
    hashes = []
    for index, source in enumerate(sources):
        (path / "backend.py").write_text("raise SystemExit('no wheel today')" if source == BROKEN else BACKEND)
        (path / "planted/__init__.py").write_text(f"NAME = '{index}'\n{source}\n")
        run_git(path, "add", ".")
        run_git(path, "commit", "--quiet", f"--message=<b>Commit {index}")
        hashes.append(run_git(path, "rev-parse", "HEAD"))
    return hashes
