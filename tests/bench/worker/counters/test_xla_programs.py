"""Counts from XLA's programs, against arithmetic."""

import sys

import pytest
import tensorflow as tf

from lossscale_bench.worker import _private
from lossscale_bench.worker.counters import xla_programs

ROWS, WIDTH = 4096, 64
TABLE_BYTES, ROW_BYTES = 4 * ROWS * WIDTH, 4 * WIDTH


def compile_to_hlo(function, *arguments):
    get_ir = tf.function(function, jit_compile=True, autograph=False).experimental_get_compiler_ir(*arguments)
    return get_ir(stage="optimized_hlo_proto_serialized")


def assign_value(variable, value):
    variable.assign(value)


def count_program(function, *arguments, is_whole_step=True):
    return xla_programs.count_programs(
        [xla_programs.Program(_private.read_hlo(compile_to_hlo(function, *arguments)))], is_whole_step
    )


@pytest.mark.parametrize("dtype", [tf.float16, tf.float32, tf.int64])
def test_a_fused_kernel_reads_each_operand_once(dtype):
    x = tf.ones([ROWS, WIDTH], dtype)
    counts = count_program(lambda x, y: x * y + x, x, x + 1)
    three_arrays = 3 * ROWS * WIDTH * dtype.size
    assert counts["bytes_moved"] == three_arrays
    assert three_arrays <= counts["device_bytes"] < three_arrays + 100


def test_an_update_in_place_needs_no_second_buffer():
    table = tf.Variable(tf.ones([ROWS, WIDTH]))
    counts = count_program(lambda: assign_value(table, table * 2))
    assert counts["bytes_moved"] == pytest.approx(2 * TABLE_BYTES, abs=100)
    assert counts["device_bytes"] == pytest.approx(TABLE_BYTES, abs=100)


def test_a_gather_reads_only_its_rows():
    counts = count_program(lambda x, rows: tf.gather(x, rows), tf.ones([ROWS, WIDTH]), tf.range(100, dtype=tf.int64))
    assert counts["bytes_moved"] == 2 * 100 * ROW_BYTES + 100 * 8


def test_a_scatter_touches_only_its_rows():
    table = tf.Variable(tf.ones([ROWS, WIDTH]))

    def scatter_rows(rows, updates):
        table.scatter_nd_add(rows, updates)

    counts = count_program(scatter_rows, tf.range(100, dtype=tf.int64)[:, None], tf.ones([100, WIDTH]))
    assert 3 * 100 * ROW_BYTES <= counts["bytes_moved"] < TABLE_BYTES / 4


def test_a_loop_counts_for_each_trip_and_a_branch_for_its_costlier_side():
    table = tf.Variable(tf.ones([ROWS, WIDTH]))

    def run_loop():
        tf.while_loop(lambda i: i < 7, lambda i: (assign_value(table, tf.sin(table)), i + 1)[1:], [0])

    counts = count_program(run_loop)
    assert (counts["loops"], counts["loop_trips"]) == (1, 7)
    assert counts["bytes_moved"] == pytest.approx(7 * 2 * TABLE_BYTES, abs=1000)
    x = tf.ones([ROWS, WIDTH])
    branch = count_program(
        lambda p, x: tf.cond(p, lambda: tf.sin(x[:1]), lambda: x[:1] @ x[:WIDTH]), tf.constant(True), x
    )
    assert WIDTH * ROW_BYTES < branch["bytes_moved"] < TABLE_BYTES


@pytest.mark.parametrize("rows, large", [(256, 1), (255, 0)])
def test_large_copies_and_no_bytes_for_a_part_of_a_step(rows, large):
    table = tf.Variable(tf.ones([rows, WIDTH]))
    counts = count_program(lambda x: assign_value(table, x), table + 1, is_whole_step=False)
    assert counts == {"large_copies": large, "loops": 0, "loop_trips": 0}


def test_each_program_is_taken_once_and_is_unknown_without_the_private_class(tmp_path, monkeypatch):
    path, program = tmp_path / "module_0.cpu_after_optimizations.hlo.pb", compile_to_hlo(lambda x: x + 1, tf.ones([2]))
    dump_directory = xla_programs.DumpDirectory(tmp_path)
    path.write_bytes(program)
    assert (len(dump_directory.take()), dump_directory.take()) == (1, [])
    path.write_bytes(program)
    monkeypatch.setitem(sys.modules, "tensorflow.compiler.xla.service.hlo_pb2", None)
    assert dump_directory.take() is None
