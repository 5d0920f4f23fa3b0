"""Writes docs/reference.md from the library's docstrings: `tools/bazel run //tools:reference`."""

import enum
import inspect
import os
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

import lossscale
from lossscale._step.plan import Plan
from lossscale.diagnosis import Cure, Diagnosis, LayerRange

RETURNED = (Plan, Cure, Diagnosis, LayerRange)  # Users meet these, and never make one.
HEADING = """# API reference

Made from the docstrings by `tools/bazel run //tools:reference`. The examples run after `import keras`,
`import tensorflow as tf` and `from lossscale import *`. [The library](library.md) says how the parts fit together."""
_BASES = {
    lossscale.LossScale: "As in [LossScale](#lossscale)",
    keras.optimizers.Optimizer: "As in Keras's optimizers",
    keras.callbacks.Callback: "As in Keras's callbacks",
    tf.GradientTape: "As in `tf.GradientTape`",
}
_LISTS = {"Args:": "Argument", "Attributes:": "Attribute", "Raises:": "Raises"}


def members(cls: type) -> dict[str, Any]:
    """The public methods and properties that the class itself defines."""
    found = {name: getattr(cls, name) for name in vars(cls) if name == "__call__" or not name.startswith("_")}
    return {name: thing for name, thing in found.items() if isinstance(thing, property) or inspect.isroutine(thing)}


def _signature(name: str, function: Any) -> str:
    """Without annotations, whose text differs between releases of Python and TensorFlow."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    bare = [p.replace(default=p.default.value) if isinstance(p.default, enum.Enum) else p for p in bare]
    return f"{name}{inspect.Signature(bare)}"


def _markdown(docstring: str) -> Iterator[str]:
    for block in inspect.cleandoc(docstring).split("\n\n"):
        first, _, rest = block.partition("\n")
        if first.startswith(">>>"):
            yield f"```pycon\n{block}\n```"
        elif first in _LISTS:
            entries = (
                " ".join(entry.split()).partition(": ") for entry in re.split(r"\n(?=\S)", textwrap.dedent(rest))
            )
            rows = [f"| `{name}` | {text.replace('|', '&#124;')} |" for name, _, text in entries]
            yield "\n".join([f"| {_LISTS[first]} | |", "|---|---|", *rows])
        else:
            yield block


def _entry(thing: Any) -> Iterator[str]:
    name = thing.__name__
    yield f"## {name}"
    if thing not in RETURNED:
        call = _signature(f"lossscale.{name}", thing.__init__ if inspect.isclass(thing) else thing)
        yield "```text\n" + textwrap.fill(call, 110, subsequent_indent="    ") + "\n```"
    yield from _markdown(thing.__doc__)
    if not inspect.isclass(thing):
        return
    others: dict[str, list[str]] = {}
    for member, value in members(thing).items():
        if value.__doc__:
            yield f"### `{name}.{member if isinstance(value, property) else _signature(member, value)}`"
            yield from _markdown(value.__doc__)
        elif thing not in RETURNED:
            bases = (text for base, text in _BASES.items() if base in thing.__mro__[1:] and hasattr(base, member))
            others.setdefault(next(bases, "Also"), []).append(f"`{member}`")
    if others:
        yield f"### More of {name}"
        yield textwrap.fill(" ".join(f"{lead}: {', '.join(names)}." for lead, names in others.items()), 120)


def text() -> str:
    public = [getattr(lossscale, name) for name in lossscale.__all__]
    things = [*sorted(public, key=lambda thing: thing is not lossscale.LossScaleOptimizer), *RETURNED]
    index = [f"| [{t.__name__}](#{t.__name__.lower()}) | {str(t.__doc__).splitlines()[0]} |" for t in things]
    blocks = [HEADING, "\n".join(["| Name | |", "|---|---|", *index]), *(b for thing in things for b in _entry(thing))]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    root = Path(os.environ.get("BUILD_WORKSPACE_DIRECTORY") or Path(__file__).parents[1])
    (root / "docs/reference.md").write_text(text(), encoding="utf-8")
