"""Finds the Python function that created each operation, as "file:function:line"."""

import ast
import functools
import linecache
import re
import sysconfig
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from lossscale_bench.worker import _private
from lossscale_bench.worker._private import Frame

UNKNOWN = ""

# Files that only create operations on behalf of their caller. TensorFlow's v1 optimizers and its tape do not.
_WRAPPER_FILES = re.compile(
    r"tensorflow/(?!python/(training/|eager/backprop\.py))"
    r"|(tf_)?keras/(src/)?(ops/|tree/|random/|backend\.py|backend/(?!tensorflow/trainer\.py)|utils/(traceback_|tf_))"
    r"|(optree|numpy|wrapt)/|__autograph_generated_file|<"
)
# The frames between a tape, or `tf.gradients`, and the gradient function of one forward operation.
_GRADIENT_CALLERS = {
    "tensorflow/python/eager/backprop.py": "_gradient_function",
    "tensorflow/python/ops/gradients_util.py": "_MaybeCompile",
}
_GRADIENT_SCOPE = re.compile(r"\bgradient(_tape|s)(_\d+)?/|_grad(?=/)")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


class Node(NamedTuple):
    """An operation of a graph or of an eager step."""

    name: str  # Empty in eager code.
    type: str
    frames: Iterable[Frame]  # Innermost first.
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]


@functools.cache
def get_package_path(path: str) -> str:
    """Returns `path` relative to the parent of its top-level package, or its file name if it is in no package."""
    root = Path(path).parent
    while (root / "__init__.py").exists() and root != root.parent:
        root = root.parent
    return Path(path).relative_to(root).as_posix()


@functools.cache
def _is_wrapper_file(path: str) -> bool:
    relative = get_package_path(path)
    return bool(_WRAPPER_FILES.match(relative)) or Path(path) == _STANDARD_LIBRARY / relative


@functools.cache
def _list_function_definitions(path: str) -> list[ast.FunctionDef]:
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:  # The file was edited after it was imported.
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]


@functools.cache
def _format_source(frame: Frame) -> str:
    """A lambda or a comprehension takes the name of the innermost function definition around it."""
    function = frame.function
    if function.startswith("<"):
        for definition in _list_function_definitions(frame.path):
            if definition.lineno <= frame.line <= (definition.end_lineno or 0):
                function = definition.name
    return f"{get_package_path(frame.path)}:{function}:{frame.line}"


def remove_line(source: str) -> str:
    return source.rpartition(":")[0]


def _list_scopes(name: str) -> Iterator[str]:
    """Yields "a/b/c", "a/b", "a" and "" for the name "a/b/c"."""
    while name:
        yield name
        name = name.rpartition("/")[0]
    yield ""


def _find_creator(frames: Iterable[Frame], uses_library: bool) -> tuple[Frame | None, bool]:
    """Returns the frame that created an operation, and whether it is a gradient function.

    That is the innermost frame outside the wrapper files. A replica's thread may have none, and then it is the
    outermost of TensorFlow's.
    """
    callee = None
    for frame in frames:
        relative = get_package_path(frame.path)
        if callee and _GRADIENT_CALLERS.get(relative) == frame.function:
            return callee, True
        if relative.startswith("lossscale_bench/worker/counters/"):  # The graph was rebuilt from a GraphDef just now.
            return None, False
        if not _is_wrapper_file(frame.path) and (uses_library or not relative.startswith("lossscale/")):
            return frame, False
        if relative not in _GRADIENT_CALLERS and "/" in relative:
            callee = frame
    return callee, False


def find_sources(nodes: Sequence[Node], uses_library: bool) -> list[str]:
    """Returns the source of each of `nodes`, which are in creation order.

    A gradient operation gets the source of its forward operation, or that of TensorFlow's gradient function if the
    forward operation is ambiguous. Unless the step `uses_library`, frames of lossscale are skipped: they are methods
    that it patched for another case in the process.
    """
    sources: list[str] = []
    forward = _ForwardIndex()
    for node in nodes:
        creator, is_gradient = _find_creator(node.frames, uses_library)
        source = _format_source(creator) if creator else UNKNOWN
        if creator and is_gradient:
            source = forward.find_source(node, creator) or source
        else:
            forward.add_node(node, source)
        sources.append(source)
    return sources


_map_gradient_functions = functools.cache(_private.map_gradient_functions)


class _ForwardIndex:
    """The sources of forward operations, by type and by each name scope or tensor."""

    def __init__(self) -> None:
        self._by_scope: dict[tuple[str, str], set[str]] = defaultdict(set)
        self._by_tensor: dict[tuple[str, Hashable], set[str]] = defaultdict(set)

    def add_node(self, node: Node, source: str) -> None:
        for scope in _list_scopes(node.name):
            self._by_scope[node.type, scope].add(source)
        for tensor in (*node.inputs, *node.outputs):
            self._by_tensor[node.type, tensor].add(source)

    def find_source(self, node: Node, gradient_function: Frame) -> str | None:
        """Matches by the forward operation's type, then by the name scope, and then by a shared tensor."""
        types = _map_gradient_functions().get((gradient_function.path, gradient_function.function), ())
        candidates: set[str] = set()
        for scope in _list_scopes(_GRADIENT_SCOPE.sub("", node.name).rpartition("/")[0]):
            if candidates := {source for op_type in types for source in self._by_scope.get((op_type, scope), ())}:
                break
        if _count_functions(candidates) > 1:
            keys = [(op_type, tensor) for op_type in types for tensor in node.inputs]
            candidates &= {source for key in keys for source in self._by_tensor.get(key, ())}
        return min(candidates) if _count_functions(candidates) == 1 else None


def _count_functions(sources: Iterable[str]) -> int:
    return len(set(map(remove_line, sources)))
