"""The reference is current, the GAN trains, and the oldest releases that CI runs are those that we claim."""

import inspect
import re
import runpy
import tomllib
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import lossscale
from tools import reference

ROOT = Path(__file__).parents[2]


def test_reference_is_current():
    assert (ROOT / "docs/reference.md").read_text() == reference.text(), "Run `tools/bazel run //tools:reference`."


@pytest.mark.parametrize("name", lossscale.__all__)
def test_reference_explains_every_argument_and_names_every_member(name):
    thing, entry = getattr(lossscale, name), re.search(rf"\n## {name}\n(.*?)\n## ", reference.text(), re.DOTALL)[1]
    arguments = set(inspect.signature(thing.__init__ if inspect.isclass(thing) else thing).parameters) - {"self"}
    assert arguments <= set(re.findall(r"^\| `\**(\w+)` \| \S", entry, re.MULTILINE))
    for member, value in vars(thing).items() if inspect.isclass(thing) else ():
        if not member.startswith("_") and (isinstance(value, property) or inspect.isfunction(value)):
            assert re.search(rf"`({name}\.)?{member}\b", entry)


def test_gan_learns_and_only_the_critic_skips_the_bad_batch():
    ran = runpy.run_path(str(ROOT / "examples/gan.py"), run_name="__main__")
    assert ran["centre"] == pytest.approx(ran["CENTRE"], abs=0.5)
    generator, critic = ran["generator"].optimizer, ran["critic"].optimizer
    assert int(critic.skipped_steps) >= 1
    ran["make_step"](ran["generator"], ran["critic"])(np.full((ran["BATCH"], 2), np.nan, np.float32))
    assert (bool(generator.last_step_skipped), bool(critic.last_step_skipped)) == (False, True)


@pytest.mark.parametrize("package", ["tensorflow", "keras"])
def test_oldest_lock_holds_the_lower_bounds(package):
    needs = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    (bound,) = [s.version for need in needs if need.name == package for s in need.specifier if s.operator == ">="]
    locked = re.search(rf"^{package}==(\S+)", (ROOT / "tools/requirements-oldest.txt").read_text(), re.MULTILINE)[1]
    assert Version(locked) == Version(bound)
