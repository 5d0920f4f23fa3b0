"""Converts the entries of `keep_float32` to layers, and layers to entries."""

import collections
import fnmatch
import re
from collections.abc import Collection, Iterable

import keras

from lossscale._policies import tree

Selector = str | type[keras.Layer]
OWN_CODE_SUFFIX = "/."


def select_layers(model: keras.Layer, selectors: Iterable[Selector]) -> set[keras.Layer]:
    selected = set[keras.Layer]()
    paths = tree.get_paths(model)
    stable_paths = get_stable_paths(model)
    for selector in selectors:
        includes_sublayers = True
        if isinstance(selector, str):
            includes_sublayers = not f"/{selector}".endswith(OWN_CODE_SUFFIX)
            text = selector if includes_sublayers else selector[: -len(OWN_CODE_SUFFIX)]
            matches = _match_text(text, paths, stable_paths)
        elif isinstance(selector, type) and issubclass(selector, keras.Layer):
            matches = [layer for layer in paths if isinstance(layer, selector)]
        else:
            raise TypeError(f"keep_float32 takes names, paths, patterns and classes of layers, got {selector!r}.")
        if not matches:
            description = f"named {selector!r}" if isinstance(selector, str) else f"of the class {selector.__name__}"
            first_names = ", ".join(list(tree.get_unique_names(model).values())[1:9])
            raise ValueError(f"{model.name} has no layer {description}. Its first layers are {first_names}.")
        for layer in matches:
            selected.update(tree.get_paths(layer) if includes_sublayers else [layer])
    return selected


def _match_text(text: str, paths: dict[keras.Layer, str], stable_paths: dict[keras.Layer, str]) -> list[keras.Layer]:
    """Interprets `text` as a path, a name, a class name and a pattern, and returns the first nonempty match."""
    aliases = {layer: (layer.name, path, stable_paths[layer], f"/{path}") for layer, path in paths.items() if path}
    return (
        [layer for layer, path in paths.items() if path == text]
        or resolve_path(next(iter(paths)), text)
        or [layer for layer in paths if layer.name == text]
        or [layer for layer in paths if text in (base.__name__ for base in type(layer).__mro__)]
        or [layer for layer, names in aliases.items() if any(fnmatch.fnmatchcase(name, text) for name in names)]
    )


def resolve_path(model: keras.Layer, path: str) -> list[keras.Layer]:
    """Returns the layers at `path`, each component of which is a name or a key such as `Dense#2`."""
    layers = [model]
    for component in filter(None, path.split("/")):
        keys = [item for layer in layers for item in tree.get_child_keys(layer).items()]
        layers = [child for child, key in keys if component in (child.name, key)]
    return layers


def get_stable_paths(model: keras.Layer) -> dict[keras.Layer, str]:
    """Returns paths that also fit another build: a key such as `Dense#2` replaces each automatic name."""
    paths = {model: ""}
    for parent in tree.get_paths(model):
        keys = tree.get_child_keys(parent)
        name_counts = collections.Counter(child.name for child in keys)
        for child, key in keys.items():
            is_automatic = _has_automatic_name(child) or (_has_automatic_name(parent) and parent.name in child.name)
            component = key if is_automatic or name_counts[child.name] > 1 else child.name
            paths.setdefault(child, tree.join_path(paths[parent], component))
    return paths


def _has_automatic_name(layer: keras.Layer) -> bool:
    """Keras derives `dense_3` from `Dense`, and `Bidirectional` prefixes that with a direction."""
    stem = re.sub(r"^(forward|backward)_|_\d+$", "", layer.name)
    return type(layer).__name__.lower().replace("_", "") in (stem.replace("_", ""), layer.name.replace("_", ""))


def build_selectors(model: keras.Layer, kept: Collection[keras.Layer]) -> dict[str, list[keras.Layer]]:
    """Returns few entries that select exactly `kept`, each mapped to the layers that it matches."""
    paths = tree.get_paths(model)
    stable_paths = get_stable_paths(model)
    subtrees = {la: set(filter(tree.has_adjustable_policy, tree.get_paths(la))) for la in paths if la in kept}
    fully_kept = {layer for layer, subtree in subtrees.items() if subtree.issubset(kept)}
    entries = dict[str, list[keras.Layer]]()
    covered = set[keras.Layer]()
    for layer in subtrees:
        if layer in covered or (tree.is_graph_model(layer) and layer not in fully_kept):
            continue
        text = stable_paths[layer]
        matches = [layer]
        general_texts = [type(layer).__name__]
        if text.rpartition("/")[2] == layer.name:
            general_texts.append(f"*/{layer.name}")
        for general_text in general_texts:
            candidates = _match_text(general_text, paths, stable_paths)
            uncovered = [candidate for candidate in candidates if candidate not in covered]
            allowed = fully_kept if layer in fully_kept else set(kept)
            if len(uncovered) > 1 and layer in candidates and allowed.issuperset(candidates):
                text = general_text
                matches = uncovered
                break
        if layer in fully_kept:
            entries[text or "*"] = matches
            covered.update(sublayer for match in matches for sublayer in subtrees[match])
        else:
            entries[(text + OWN_CODE_SUFFIX).removeprefix("/")] = matches
            covered.update(match for match in matches if match not in fully_kept)
    return entries
