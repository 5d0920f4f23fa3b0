"""The operations that one step executes if its gradients are finite, each with its source."""

import bisect
import dataclasses
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from lossscale_bench.worker import _private
from lossscale_bench.worker.counters import sources, xla_programs

XLA_LAUNCH = "XlaLaunch"  # The type given to the call of a function that XLA compiled.

_FREE_TYPES = {"Const", "_EagerConst", "Identity", "NoOp", "Placeholder"}
_COLLECTIVE_PREFIXES = ("CollectiveReduce", "CollectiveGather", "NcclAllReduce")
_WRITE_PREFIXES = ("Assign", "ResourceApply", "ResourceSparseApply", "ResourceScatter")
# What the graph optimizer adds to a node's name when it lowers control flow, inlines a branch, or rewrites the node.
_NAME_DECORATIONS = re.compile(
    r"/(then|else|body|cond)/_\d+(?=/)|_tfg_inlined_.*|-\d+-[\w-]+-LayoutOptimizer$"
    r"|ArithmeticOptimizer/[A-Za-z]+_((Leaf|Internal)_\d+_)?"
)


class Operation(NamedTuple):
    type: str
    source: str
    is_compiled: bool = False  # Whether it is inside a function that XLA compiled.


@dataclasses.dataclass
class Totals:
    operations: Counter[Operation] = dataclasses.field(default_factory=Counter)
    host_reads: int = 0

    def add_totals(self, other: "Totals") -> None:
        self.operations.update(other.operations)
        self.host_reads += other.host_reads

    def count_ops(self) -> int:
        return sum(count for operation, count in self.operations.items() if not operation.is_compiled)

    def count_collectives(self) -> int:
        return self._count_prefixed(_COLLECTIVE_PREFIXES)

    def count_writes(self) -> int:
        return self._count_prefixed(_WRITE_PREFIXES)

    def _count_prefixed(self, prefixes: tuple[str, ...]) -> int:
        return sum(count for operation, count in self.operations.items() if operation.type.startswith(prefixes))


@dataclasses.dataclass
class Body:
    """A graph with the functions that it calls, or one call of an eager step.

    Attributes:
        totals: what a step with finite gradients executes.
        nodes: the operations of all branches, under each name that the runtime may give them when it inlines calls.
        launch: the operation that executes all of the body, if it is one operation or one XLA program.
    """

    totals: Totals = dataclasses.field(default_factory=Totals)
    nodes: dict[str, Operation] = dataclasses.field(default_factory=dict)
    launch: Operation | None = None

    def add_callee_nodes(self, call_name: str, callee: "Body") -> None:
        for name, operation in callee.nodes.items():
            self.nodes[f"{call_name}/{name}"] = operation
            self.nodes.setdefault(name, operation)

    def find_node(self, runtime_name: str) -> Operation | None:
        """Matches the longest run of name scopes. Inlining adds prefixes, and the graph optimizer adds suffixes."""
        parts = _NAME_DECORATIONS.sub("", runtime_name).split("/")
        for length in range(len(parts), 0, -1):
            for start in range(len(parts) - length, -1, -1):
                if operation := self.nodes.get("/".join(parts[start : start + length])):
                    return operation
        return None


class StepOperations:
    """The operations of a step, and the lookup from a profiler's event to the operation behind it."""

    def __init__(self, uses_library: bool = True) -> None:
        self.totals = Totals()
        self._find_sources = functools.partial(sources.find_sources, uses_library=uses_library)
        self._bodies: list[Body] = []
        self._end_times: list[int] = []  # Of each of an eager step's calls.
        self._functions: dict[str, Body] = {}
        self._compiled: dict[str, Body] = {}  # By function name. Each has its first `launch`.

    def add_graph(self, graph: tf.Graph, target: tf.Operation | None = None, is_compiled: bool = False) -> None:
        """Adds all of `graph`, or with `target` only the operations that it depends on."""
        ops = graph.get_operations()
        if target is not None:
            needed = _collect_dependencies(target)
            ops = [op for op in ops if op.name in needed]
        body = self._analyze_ops(graph, ops)
        if is_compiled:
            body = self._compiled[""] = _wrap_in_launch(body, self._find_sources([_make_node(ops[0])])[0])
        self._add_body(body)

    def add_eager_trace(self, trace: _private.EagerTrace) -> None:
        nodes = [sources.Node("", call.type, call.frames, call.inputs, call.outputs) for call in trace.calls]
        for call, source in zip(trace.calls, self._find_sources(nodes)):
            operation = Operation(call.type, source)
            if call.function:
                self._add_body(self._analyze_call(call.function, source))
            else:
                self._add_body(Body(_count_operation(operation), launch=operation))
            self._end_times.append(call.end_ns)
        self.totals.host_reads += trace.host_reads

    def find_operation(self, node_name: str, node_type: str, time_ns: int) -> Operation:
        """Returns the operation that ran at `time_ns`, under the runtime's name and type, which may be empty.

        An operation that the runtime or `fit` added has no source.
        """
        unknown = Operation(node_type, sources.UNKNOWN)
        index = bisect.bisect_left(self._end_times, time_ns)
        if index == len(self._bodies):
            return unknown
        body = self._bodies[index]
        if body.launch is None:
            operation = body.find_node(node_name)
            return operation if operation and (operation.type != XLA_LAUNCH or _is_call(node_type)) else unknown
        return body.launch if self._end_times or _is_call(node_type) else unknown

    def find_compiled_operation(self, module_name: str, work: Mapping[xla_programs.Origin, int]) -> Operation:
        """Returns the operation with the most `work` in the function with the most, of those fused into one kernel."""
        by_operation: Counter[Operation] = Counter()
        by_function: Counter[str] = Counter()
        for origin, elements in sorted(work.items()):
            operation = self._find_compiled_node(module_name, *origin)
            by_operation[operation] += elements
            by_function[sources.remove_line(operation.source)] += elements
        return max(by_operation, key=lambda each: (by_function[sources.remove_line(each.source)], by_operation[each]))

    def find_launch(self, module_name: str) -> Operation | None:
        """Returns the call of the compiled function behind an XLA program."""
        return next((body.launch for body in self._rank_compiled(module_name)), None)

    def _rank_compiled(self, module_name: str) -> list[Body]:
        """XLA names a module after its function, so that function comes first."""
        names = sorted(self._compiled, key=lambda name: f"{name.lstrip('_')}_" not in module_name)
        return [self._compiled[name] for name in names]

    def _find_compiled_node(self, module_name: str, node_name: str, op_type: str) -> Operation:
        for body in self._rank_compiled(module_name):
            operation = body.find_node(node_name)
            if operation and operation.type == op_type:
                return operation._replace(is_compiled=True)
        return Operation(op_type, sources.UNKNOWN, is_compiled=True)

    def _add_body(self, body: Body) -> None:
        self._bodies.append(body)
        self.totals.add_totals(body.totals)

    def _analyze_call(self, function: _private.Function, source: str) -> Body:
        if function.name not in self._functions:
            graph = self._find_original_graph(function.graph) if _is_imported(function.graph) else function.graph
            self._functions[function.name] = self._analyze_ops(graph, graph.get_operations())
        body = self._functions[function.name]
        if not function.is_compiled:
            return body
        body = _wrap_in_launch(body, source)
        self._compiled.setdefault(function.name, body)
        return body

    @functools.cached_property
    def _traced_graphs(self) -> dict[frozenset[tuple[str, int]], list[tf.Graph]]:
        by_types = defaultdict(list)
        for graph in _private.list_function_graphs():
            if not _is_imported(graph):
                by_types[_count_types(op.type for op in graph.get_operations())].append(graph)
        return by_types

    def _find_original_graph(self, imported: tf.Graph) -> tf.Graph:
        """Returns the traced graph that `imported` is a copy of, if it is alive: a copy has no tracebacks.

        lossscale compiles such a copy of its update, so that equal updates share one program.
        """
        ops = imported.get_operations()
        callee_types = _count_types(_private.list_function_op_types(imported))
        candidates = [
            graph
            for graph in self._traced_graphs.get(_count_types(op.type for op in ops), ())
            if _count_types(_private.list_function_op_types(graph)) == callee_types
        ]
        names = {op.name for op in ops}
        return max(
            candidates, key=lambda graph: sum(op.name in names for op in graph.get_operations()), default=imported
        )

    def _analyze_ops(self, graph: tf.Graph, ops: Sequence[tf.Operation]) -> Body:
        body = Body()

        def analyze_callee(op: tf.Operation, attribute: str, source: str) -> Totals:
            callee = self._analyze_call(_private.get_function(graph, op.get_attr(attribute).name), source)
            body.add_callee_nodes(op.name, callee)
            if callee.launch:
                body.nodes[op.name] = callee.launch
            return callee.totals

        for op, source in zip(ops, self._find_sources([_make_node(op) for op in ops])):
            operation = body.nodes[op.name] = Operation(op.type, source)
            if op.type.endswith("PartitionedCall"):
                body.totals.add_totals(analyze_callee(op, "f", source))
                continue
            body.totals.add_totals(_count_operation(operation))
            if op.type in ("If", "StatelessIf"):
                # Finite gradients take the branch with the most writes, the update, or else the shorter branch.
                branches = [analyze_callee(op, attribute, source) for attribute in ("then_branch", "else_branch")]
                body.totals.add_totals(max(branches, key=lambda branch: (branch.count_writes(), -branch.count_ops())))
                body.totals.host_reads += 1
            elif op.type in ("While", "StatelessWhile"):
                if "loss_scale_retry" not in op.name:  # The tape's retry loop runs only after an overflow.
                    body.totals.add_totals(analyze_callee(op, "body", source))
                body.totals.host_reads += 1
        return body


def _count_types(op_types: Iterable[str]) -> frozenset[tuple[str, int]]:
    return frozenset(Counter(op_type for op_type in op_types if op_type not in _FREE_TYPES).items())


def _is_imported(graph: tf.Graph) -> bool:
    first = next((op for op in graph.get_operations() if op.type not in _FREE_TYPES), None)
    return first is not None and not first.traceback


def _is_call(node_type: str) -> bool:
    return not node_type or node_type.endswith(("PartitionedCall", XLA_LAUNCH)) or node_type.startswith("__inference")


def _count_operation(operation: Operation) -> Totals:
    return Totals() if operation.type in _FREE_TYPES else Totals(Counter([operation]))


def _wrap_in_launch(body: Body, source: str) -> Body:
    launch = Operation(XLA_LAUNCH, source)
    operations = Counter([launch])
    for operation, count in body.totals.operations.items():
        if operation.type != XLA_LAUNCH:  # XLA inlines a nested compiled function.
            operations[operation._replace(is_compiled=True)] += count
    return Body(Totals(operations, body.totals.host_reads), body.nodes, launch)


def _iterate_frames(op: tf.Operation) -> Iterator[_private.Frame]:
    traceback = op.traceback or ()
    for index in reversed(range(len(traceback))):
        frame = traceback[index]
        yield _private.Frame(frame.filename, frame.lineno, frame.name)


def _make_node(op: tf.Operation) -> sources.Node:
    # Constants are half of a graph, and are never counted.
    frames = () if op.type == "Const" else _iterate_frames(op)
    return sources.Node(op.name, op.type, frames, list(map(id, op.inputs)), list(map(id, op.outputs)))


def _collect_dependencies(target: tf.Operation) -> set[str]:
    names = set()
    pending = [target]
    while pending:
        op = pending.pop()
        if op.name not in names:
            names.add(op.name)
            pending += [*op.control_inputs, *(tensor.op for tensor in op.inputs)]
    return names
