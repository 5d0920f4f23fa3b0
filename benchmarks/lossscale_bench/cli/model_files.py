"""The flags `--model` and `--data`, and the checks of their files that run before TensorFlow starts."""

import contextlib
import hashlib
import json
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from lossscale_bench.errors import UsageError

if TYPE_CHECKING:
    import numpy as np

    from lossscale_bench.store.schema import ModelFiles

# Uncompressed, since a small archive can hold a huge file.
MAXIMUM_BYTES = {"model": 16 * 2**30, "configuration": 64 * 2**20, "data": 2 * 2**30}
DATA_PARTS = ("x", "y", "sample_weight")
# Keras imports these packages itself, and every worker imports lossscale.
_IMPORTED_PACKAGES = ("keras", "keras_hub", "keras_cv", "keras_nlp", "lossscale")


def define_flags(values: flags.FlagValues) -> None:
    """Each command defines --batch_size itself, with its own help text."""
    flags.DEFINE_string("model", None, "A compiled model of yours, as a .keras file.", flag_values=values)
    flags.DEFINE_string("data", None, "For --model: an .npz file: x, and any y and sample_weight.", flag_values=values)
    flags.DEFINE_string("loss", None, "For --model: a Keras loss and Adam, in place of its own.", flag_values=values)
    flags.DEFINE_list("import", [], "For --model: modules that register its own layers.", flag_values=values)


def parse_model_files(values: flags.FlagValues, exclusive_flag: str, *dependent_flags: str) -> "ModelFiles | None":
    """Validates the flags and their files. --model excludes `exclusive_flag`, and `dependent_flags` require it."""
    if values.model is None:
        if given := [name for name in ("data", "loss", "import", *dependent_flags) if values[name].present]:
            raise UsageError(f"--{given[0]} goes with --model=FILE.keras.")
        return None
    if values[exclusive_flag].present:
        raise UsageError(f"Give --model or --{exclusive_flag}, not both.")
    if values.data is None:
        raise UsageError("--model needs --data=FILE.npz, with the key x, and y if the model has targets.")
    from lossscale_bench.store.schema import ModelFiles

    model, data = (Path(path).expanduser().absolute() for path in (values.model, values.data))
    check_model(model, has_imports=bool(values["import"].value), with_loss=values.loss is None)
    check_data(data)
    batch_size = values.batch_size if "batch_size" in values else None
    settings = {"loss": values.loss, "batch_size": batch_size or 32, "imports": values["import"].value}
    return ModelFiles(model=str(model), data=str(data), digest=_compute_digest(model, data), **settings)


def _compute_digest(*paths: Path) -> str:
    """Hashes the checksums that the archives store, so it reads no member."""
    members = []
    for path in paths:
        with _open_archive(path, "archive") as archive:
            members += [
                (member.filename, member.CRC, member.file_size)
                for member in archive.infolist()
                if member.filename != "metadata.json"
            ]
    return hashlib.sha256(repr(members).encode()).hexdigest()[:16]


def check_unchanged(stored: "ModelFiles | None") -> None:
    if stored and stored.digest != _compute_digest(Path(stored.model), Path(stored.data)):
        raise UsageError(f"{stored.model} or {stored.data} has changed, so the run cannot be resumed. Start a new one.")


def _get_custom_object_name(entry: dict[str, Any]) -> str | None:
    """Returns the name of the class or function in `entry`, if only a module of the user can provide it."""
    name = entry.get("config") if entry.get("class_name") == "function" else entry.get("registered_name")
    if (
        "class_name" not in entry
        or not isinstance(name, str)
        or (entry["class_name"] == "function" and ">" not in name)
    ):
        return None
    packages = {str(entry.get("module")).partition(".")[0], name.partition(">")[0].lower()}
    return name if packages.isdisjoint(_IMPORTED_PACKAGES) else None


def check_model(path: Path, has_imports: bool = True, with_loss: bool = True) -> None:
    """Keras loads HDF5 files without safe mode, and its older releases unpickle .npz weights and PyTorch modules."""

    def reject_torch_module(entry: dict[str, Any]) -> dict[str, Any]:
        if entry.get("class_name") == "TorchModuleWrapper":
            raise UsageError(f"{path} holds a pickled PyTorch module, and nothing is unpickled.")
        return entry

    hint = 'Write one with model.save("model.keras")'
    if path.suffix != ".keras":
        raise UsageError(f"--model takes a .keras file, but got {path}. {hint}.")
    with _open_archive(path, f"Keras 3 model file. {hint}") as archive:
        sizes = {member.filename: member.file_size for member in archive.infolist()}
        if missing := [name for name in ("config.json", "model.weights.h5") if name not in sizes]:
            raise UsageError(f"{path} is not a Keras 3 model file: it holds no {missing[0]}. {hint}.")
        _check_size(path, "model", sum(sizes.values()))
        _check_size(path, "configuration", sizes["config.json"])
        try:
            config = json.loads(archive.read("config.json"), object_hook=reject_torch_module)
        except RecursionError:
            raise UsageError(f"The configuration in {path} is nested too deeply to load.") from None
    stack = [] if has_imports else [config]
    while stack:
        if isinstance(entry := stack.pop(), list):
            stack += entry
        elif isinstance(entry, dict):
            if name := _get_custom_object_name(entry):
                raise UsageError(
                    f"Cannot load {path}: Keras does not know {name!r}. Name the module that registers it: "
                    "--import=MODULE."
                )
            stack += [value for key, value in entry.items() if with_loss or key != "compile_config"]


def check_data(path: Path) -> None:
    """The file needs the key x, and may have y and sample_weight. Keys such as `x/image` form a dict."""
    with _open_archive(path, '.npz file. Write one with np.savez("data.npz", x=x, y=y)') as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        keys = {part: [key for key in members if key.partition("/")[0] == part] for part in DATA_PARTS}
        present = ", ".join(list(members)[:20]) or "none"
        if not keys["x"]:
            raise UsageError(f"{path} has no key x. It needs x, and y if the model has targets, but has: {present}.")
        if keys["sample_weight"] and not keys["y"]:
            raise UsageError(f"{path} has sample_weight but no key y. Its keys are: {present}.")
        if both := [part for part in keys if part in keys[part] and len(keys[part]) > 1]:
            raise UsageError(f"{path} has both {both[0]} and keys that begin with {both[0]}/. Keep one kind.")
        headers = {key: _read_header(archive, members[key]) for part in keys for key in keys[part]}
    for key, (_, dtype) in headers.items():
        if dtype.hasobject:
            raise UsageError(
                f"{key} in {path} holds Python objects, and nothing is unpickled. Save arrays of numbers, with "
                f"rows of one length, and a dict's under keys such as {key}/image."
            )
        if dtype.kind not in ("biufSU" if key in keys["x"] else "biuf"):
            raise UsageError(f"{key} in {path} must hold real numbers, but holds {dtype}.")
    _check_size(path, "data", sum(math.prod(shape) * dtype.itemsize for shape, dtype in headers.values()))
    rows = {shape[:1] for shape, _ in headers.values()}
    if len(rows) > 1 or rows & {(), (0,)}:
        listed = ", ".join(f"{key} has the shape {shape}" for key, (shape, _) in headers.items())
        raise UsageError(f"In {path}, every array needs one row for each example, but {listed}.")


@contextlib.contextmanager
def _open_archive(path: Path, kind: str) -> Iterator[zipfile.ZipFile]:
    if not path.is_file():
        raise UsageError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError) as error:
        raise UsageError(f"{path} is not a valid {kind}. ({error})") from error


def _read_header(archive: zipfile.ZipFile, name: str) -> tuple[tuple[int, ...], "np.dtype"]:
    import numpy as np

    with archive.open(name) as file:
        is_version_1 = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(file)
    return shape, dtype


def _check_size(path: Path, part: str, size: int) -> None:
    if size > MAXIMUM_BYTES[part]:
        hint = " A sample of it is enough." if part == "data" else ""
        raise UsageError(
            f"The {part} in {path} unpacks to {size / 2**20:,.0f} MiB, and the limit is "
            f"{MAXIMUM_BYTES[part] // 2**20:,} MiB.{hint}"
        )
