"""A step's launches: from a profiler's trace, and under the mock CUDA driver, where they equal the published ones."""

import sys
from collections import Counter
from pathlib import Path

import pytest

from lossscale_bench.store import reader
from lossscale_bench.worker.counters import kernels, launches, mock_driver, operations, profiles, step_counts, traces
from tests.support import mock_cuda


def read_published_kernels(name, gpus):
    """Returns the stored kernels of `dense` with a dynamic scale, by gradient type, mode and implementation."""
    run = reader.read_run(Path(__file__).parents[4] / "results/reference" / name / "run.json")
    return {
        (result.case.gradient_type, result.case.mode, result.case.implementation): result.costs["kernels"]
        for result in run.results
        if result.case.devices == gpus and result.status == "ok"
    }


def count_cases(gpus, rows, workload="dense", size=None):
    import keras

    from lossscale_bench.cases import Case
    from lossscale_bench.worker import devices
    from lossscale_bench.worker.steps import case_step

    keras.config.set_dtype_policy("mixed_float16")
    counts = []
    host = devices.Devices("GPU", gpus)
    for gradient_type, mode, name in rows:
        scaling = "none" if name == "bare" else "dynamic"
        step = case_step.Step(
            Case(workload, "keras_adam", gradient_type, mode, scaling, name, "GPU", gpus, size=size), host
        )
        launches.prepare_counting(step)
        step.prepare()
        step.run(1)
        counts.append(step_counts.count_step(step, None, with_launches=True)["costs"])
    return counts


ONE_GPU_CASES = [("optimizer", mode, "lossscale") for mode in ("eager", "tf_function", "xla", "fit")]
ONE_GPU_CASES += [("optimizer", "xla", name) for name in ("bare", "stock")]
ONE_GPU_CASES += [("gradient_tape", mode, "lossscale") for mode in ("tf_function", "xla")]
TWO_GPU_CASES = [("optimizer", "tf_function", "lossscale")]


@pytest.mark.parametrize(
    "run, gpus, rows, reads, copies",
    [
        ("stand_in_dense", 1, ONE_GPU_CASES, [0, 0, 0, 1, 0, 0, 2, 1], [1, 0, 0, 2, 0, 0, 2, 0]),
        ("stand_in_dense_gpus", 2, TWO_GPU_CASES, [0], [4]),
    ],
    ids=["one", "two"],
)
def test_published_counts(run, gpus, rows, reads, copies):
    counts = mock_cuda.call_function(gpus, count_cases, gpus, rows)
    stored = read_published_kernels(run, gpus)
    assert {row: each["kernels"] for row, each in zip(rows, counts)} == {row: stored[row] for row in rows}
    assert [each["device_to_host"] for each in counts] == reads
    assert [each["host_to_device"] for each in counts] == copies
    assert {each["all_reduces"] for each in counts} == {gpus - 1}


def test_an_embedding_needs_no_loop(tmp_path):
    rows, dump = [("optimizer", "xla", "lossscale")], f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text"
    flags = f"{mock_cuda.mock_cuda.get_environment(1)['XLA_FLAGS']} {dump}"
    mock_cuda.call_function(1, count_cases, 1, rows, "tests.support.token_workload:task", XLA_FLAGS=flags)
    programs = [path.read_text() for path in tmp_path.glob("*after_optimizations.txt")]
    assert any("scatter" in program for program in programs)
    assert not any(" while(" in program for program in programs)


def serialize_gpu_trace():
    """Returns a trace of two GPUs as the profiler stores it: a line for each stream, and one derived from them."""
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    space = xplane_pb2.XSpace()
    names = ["void ns::Fill<float>(float*)", "MemcpyD2H", "MemcpyH2D", "MemcpyD2D", "MemcpyP2P", "Memset 0"]
    details = ["kernel_details", *["memcpy_details"] * 4, "memset_details"]
    for device in ("/device:GPU:0", "/device:GPU:1", "/host:CPU"):
        plane = space.planes.add(name=device)
        plane.stat_metadata[9].name = "tf_op"
        for index, (name, detail) in enumerate(zip(names, details)):
            plane.event_metadata[index].name = name
            plane.stat_metadata[index].name = detail
        for name in ("Stream #14(Compute)", "XLA Ops"):
            line = plane.lines.add(name=name, timestamp_ns=5)
            for index in (0, 0, 0, 1, 2, 2, 3, 4, 5):
                event = line.events.add(metadata_id=index, duration_ps=2_000_000)
                event.stats.add(metadata_id=index)
                event.stats.add(metadata_id=9, str_value="StatefulPartitionedCall/cond/then/_3/filled:Fill")
    return space.SerializeToString()


GPU_COUNTS = {
    "kernels": 6,
    "device_to_host": 2,
    "host_to_device": 4,
    "device_copies": 2,
    "peer_copies": 2,
    "memsets": 2,
}


def test_counts_from_a_trace_are_unknown_without_its_private_parser(monkeypatch):
    data = serialize_gpu_trace()
    assert launches.count_gpu_events(traces.read_trace(data)) == GPU_COUNTS
    monkeypatch.setitem(sys.modules, "tensorflow.tsl.profiler.protobuf.xplane_pb2", None)
    assert launches.count_gpu_events(traces.read_trace(data)) == {}


def test_counts_are_unknown_if_the_profiler_misses_a_step():
    assert launches.get_median_counts([GPU_COUNTS, {}, GPU_COUNTS]) == {}
    median = launches.get_median_counts([GPU_COUNTS | {"kernels": 9}, GPU_COUNTS, GPU_COUNTS])
    assert median == GPU_COUNTS | {"launches": 8}


def test_an_active_profiler_session_gives_an_empty_trace(tmp_path):
    import tensorflow as tf

    calls = []
    with tf.profiler.experimental.Profile(str(tmp_path)):
        assert traces.record_trace(lambda: calls.append(tf.ones([2]) + 1)) == traces.Trace()
    assert len(calls) == 1


def test_kernels_of_a_trace_get_their_source_and_time():
    import tensorflow as tf

    def fill_tensor():
        return tf.fill([2], 1.0, name="filled")

    step_operations = operations.StepOperations()
    step_operations.add_graph(tf.function(fill_tensor, autograph=False).get_concrete_function().graph)
    seconds = profiles.sum_step_seconds(traces.read_trace(serialize_gpu_trace()), step_operations, 0, 10)
    source = f"tests/bench/worker/counters/test_launches.py:fill_tensor:{fill_tensor.__code__.co_firstlineno + 1}"
    expected = {("kernel", source, "Fill (Fill)"): 6 * 2e-6, ("kernel", source, "MemcpyD2D (Fill)"): 2 * 2e-6}
    assert seconds == pytest.approx(expected)


def test_mock_launches_take_the_context_of_their_own_thread_and_add_up_to_the_totals():
    threads = [
        [traces.Event("a:Mul", 10, 10, {}), traces.Event("b:Sub", 30, 10, {})],
        [traces.Event("c:Sum", 5, 20, {})],
    ]
    log = [mock_driver.LogEntry(*entry) for entry in [("k", 7, 12), ("r", 8, 15), ("", 7, 35), ("r", 8, 22)]]
    observed = kernels.list_mock_launches(traces.Trace(threads), log)
    matched = kernels.match_totals(observed, Counter({"k": 2, "r": 1, "MemcpyD2D": 1}))
    expected = [("k", ("a", "Mul")), ("r", ("c", "Sum")), ("MemcpyD2D", ("b", "Sub")), ("k", None)]
    assert [(launch.name, launch.node) for launch in matched] == expected


@pytest.mark.parametrize(
    "name, expected",
    [
        ("_ZN5Eigen8internal15EigenMetaKernelINS_15TensorEvaluatorIfEEEEvT_", "EigenMetaKernel"),
        ("_Z10FillKernelPf", "FillKernel"),
        ("void tensorflow::(anonymous namespace)::Reduce<a::B, 3>(float const*, int)", "Reduce"),
        ("Mul_GPU_DT_HALF_DT_HALF_kernel", "Mul_GPU_DT_HALF_DT_HALF_kernel"),
    ],
)
def test_kernel_names_are_shortened(name, expected):
    assert kernels.shorten_kernel_name(name) == expected
