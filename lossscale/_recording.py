"""The forward passes that gradient tapes record on this thread. A recording belongs to its tape."""

import contextlib
import dataclasses
import threading
from typing import Any, NamedTuple

import tensorflow as tf

from lossscale import _private, _variables

_ATTRIBUTE = "_lossscale_recording"
_SPANS_ATTRIBUTE = "_lossscale_tape_spans"


class Write(NamedTuple):
    """The first write of a forward pass to one variable."""

    variable: tf.Variable
    graph: tf.Graph | None  # None in eager code.
    old_values: dict[str, tf.Tensor]  # By device. Empty if they are unknown.
    increments: dict[str, tf.Tensor] | None = None  # By device, what a traced loss tracker's count grew by.
    version: int = 0  # `WatchedVariable.version` at the time.
    is_opaque: bool = False  # A traced function wrote it from eager code, which later steps cannot observe.


@dataclasses.dataclass
class Span:
    """The indices of the graph operations that were created while a tape was active."""

    start: int
    end: int | None = None


@dataclasses.dataclass(eq=False)
class Recording:
    """What the library knows of one tape's forward pass."""

    graph: tf.Graph | None
    span: Span | None = None
    scanned_end: int | None = None  # The index up to which `span` has been searched for writes.
    writes: dict[int, Write] = dataclasses.field(default_factory=dict)  # By the `id` of the variable.
    reads: dict[int, tf.Variable] = dataclasses.field(default_factory=dict)  # Of state, during discovery.
    scale_reads: dict[Any, tf.Tensor | None] = dataclasses.field(default_factory=dict)  # By loss scale.
    was_unscaled: bool = False  # Its gradients were passed to `unscale`.
    is_loss_recorded: bool = False  # A loss that the user scaled has been reported to the wrappers.
    exit_stack: contextlib.ExitStack | None = None  # Closed when the tape exits.


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.recordings: list[Recording] = []


_thread = _ThreadState()


def get_active() -> list[Recording]:
    """Returns the recordings of this thread's active tapes, outermost first."""
    return _thread.recordings


def get_recording(tape: tf.GradientTape) -> Recording | None:
    return vars(tape).get(_ATTRIBUTE)


def get_spans(graph: tf.Graph) -> list[Span]:
    """Returns the spans of all tapes in `graph`."""
    return list(_private.graphs.get_attributes(graph).get(_SPANS_ATTRIBUTE, ()))


def begin_recording(tape: tf.GradientTape) -> Recording:
    recording = get_recording(tape) or Recording(_variables.get_current_graph())
    vars(tape)[_ATTRIBUTE] = recording
    if recording.span is not None:
        recording.span.end = None
    elif recording.graph is not None and tf.inside_function():
        recording.span = Span(_private.graphs.count_operations(recording.graph))
        _private.graphs.get_attributes(recording.graph).setdefault(_SPANS_ATTRIBUTE, []).append(recording.span)
    _thread.recordings.append(recording)
    return recording


def end_recording(tape: tf.GradientTape) -> None:
    recording = get_recording(tape)
    if recording is None or recording not in _thread.recordings:
        return
    _thread.recordings.remove(recording)
    if recording.span is not None:
        recording.span.end = _private.graphs.count_operations(recording.graph)
    if recording.exit_stack is not None:
        recording.exit_stack.close()
        recording.exit_stack = None
