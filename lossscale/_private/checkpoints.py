"""How `tf.train.Checkpoint` saves and restores an object."""

import types
from collections.abc import Iterator
from typing import Any

from lossscale import _variables


class CheckpointLayout:
    """Mixin that lets a Keras optimizer choose its checkpoint entries and see those that it lacks.

    Fallback: if TensorFlow stops calling these hooks it tracks attributes, which hold the same state.
    """

    def _get_checkpoint_children(self, for_export: bool) -> dict[str, Any]:
        raise NotImplementedError

    def _restore_foreign(self, entry: "ForeignEntry") -> None:
        raise NotImplementedError

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        return self._get_checkpoint_children(save_type != "checkpoint")

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        return self._get_checkpoint_children(False).get(name)

    @property
    def _deferred_dependencies(self) -> Any:
        return _Inbox(self)

    def _get_unused_variables(self) -> Iterator[_variables.Variable]:
        """The step count and rate that Keras gives every optimizer, and that a wrapper never uses."""
        yield from getattr(self, "_variables", ())


class ForeignEntry:
    """An entry of a checkpoint that is being restored, for which `owner` has no child."""

    def __init__(self, owner: Any, name: str, position: Any) -> None:
        self.name, self._position = name, position
        checkpoint = position.checkpoint
        node_id = next(i for i, found in checkpoint.object_by_proto_id.items() if found is owner)
        node = checkpoint.object_graph_proto.nodes[node_id]
        self.siblings = {child.local_name for child in node.children}
        self.has_slots = bool(node.slot_variables)

    def restore(self, target: Any) -> None:
        self._position.restore(target)

    def forward_to(self, other: Any) -> None:
        """Restores it into the child of `other` with the same name, now or when that is created."""
        other._deferred_dependencies.setdefault(self.name, []).append(self._position)
        child = other._lookup_dependency(self.name)
        if child is not None:
            other._handle_deferred_dependencies(self.name, child)


class _Inbox(dict[str, Any]):
    """TensorFlow calls `.setdefault(name, []).append(position)` on this for an entry with no child."""

    def __init__(self, owner: CheckpointLayout) -> None:
        self._owner = owner

    def setdefault(self, name: str, default: Any = None) -> Any:
        owner = self._owner
        return types.SimpleNamespace(append=lambda at: owner._restore_foreign(ForeignEntry(owner, name, at)))
