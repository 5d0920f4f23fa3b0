"""TensorFlow's binary `BenchmarkEntries` files, as TEST_REPORT_FILE_PREFIX leaves them."""

from typing import Any

from lossscale_bench.store import durations
from lossscale_bench.store.schema import Result, Run

FORMAT = "tensorflow-entries"


def _build_message_class() -> Any:
    """Declares the two fields of test_log.proto that are read, since importing TensorFlow takes seconds and 0.5 GB."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="entries.proto", syntax="proto3")
    entry, entries = (file.message_type.add(name=name) for name in ("Entry", "Entries"))
    entry.field.add(name="name", number=1, type=field.TYPE_BYTES)
    entry.field.add(name="wall_time", number=4, type=field.TYPE_DOUBLE)
    entries.field.add(name="entry", number=1, type=field.TYPE_MESSAGE, type_name=".Entry", label=field.LABEL_REPEATED)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Entries"))


def read_entries(data: bytes, max_rows: int) -> Run:
    from google.protobuf.message import DecodeError

    try:
        entries = _build_message_class().FromString(data).entry
    except DecodeError as error:
        raise ValueError("it is neither JSON nor a whole BenchmarkEntries file") from error
    if len(entries) > max_rows:
        raise ValueError(f"it has more than the limit of {max_rows:,} entries")
    results: dict[str, Result] = {}
    errors = []
    for entry in entries:
        if not (name := entry.name.decode(errors="backslashreplace")):
            raise ValueError("an entry has no name")
        # This format cannot distinguish a time of 0 from a missing time.
        errors.append(
            durations.add_duration(results.setdefault(name, Result(case_id=name)), entry.wall_time or None, "wall_time")
        )
    if errors and all(errors):
        raise ValueError(f"no entry in it has a time: {errors[0]}")
    return Run(format=FORMAT, results=list(results.values()))
