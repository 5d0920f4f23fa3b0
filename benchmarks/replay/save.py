"""Saves whole training steps as StableHLO, for `run.py`. It runs in a worker that sees one GPU."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import lossscale
from lossscale_bench import protocol
from lossscale_bench.cases import TIMED
from lossscale_bench.worker import task as tasks
from lossscale_bench.worker.channel import Channel
from replay.job import SaveJob
from replay.programs import PROGRAMS

_LEARNING_RATE = 1e-4
WRAPPERS: dict[str, Callable[[Any], Any]] = {
    "bare": lambda adam: adam,
    "stock": keras.optimizers.LossScaleOptimizer,
    "lossscale": lossscale.LossScaleOptimizer,
}


def export_stablehlo(function: Any, inputs: list[tf.Tensor]) -> tuple[str, dict[int, int]]:
    """Returns the program, which updates its variables in place, and the argument that each such result aliases."""
    compiler_ir = function.experimental_get_compiler_ir(*inputs)
    text = compiler_ir(stage="stablehlo").replace("mhlo.copy", "stablehlo.convert")
    pairs = re.findall(r"\{(\d+)\}: \((\d+), \{\}", compiler_ir(stage="hlo").splitlines()[0])
    results = {argument: result for result, argument in pairs}

    def add_alias_attribute(match: re.Match[str]) -> str:
        if match[2] not in results:
            return match[0]
        return f"{match[1]} {{tf.aliasing_output = {results[match[2]]} : i32" + (", " if match[3] else "}")

    before, main, rest = text.partition("func.func @main")
    signature, _, body = rest.partition("\n")
    signature = re.sub(r"(%arg(\d+): tensor<[^>]*>)( \{)?", add_alias_attribute, signature)
    return f"{before}{main}{signature}\n{body}", {int(result): int(argument) for result, argument in pairs}


def save_program(directory: Path, name: str, implementation: str) -> None:
    workload, size, is_update = PROGRAMS[name]
    task = tasks.load_task(workload, TIMED, size)
    adam = keras.optimizers.Adam(_LEARNING_RATE)
    optimizer = WRAPPERS[implementation](adam)
    variables = task.variables
    optimizer.build(variables)
    batch = (
        [np.zeros(v.shape, np.float32) for v in variables] if is_update else task.get_rows(np.arange(task.batch_size))
    )

    @tf.function(jit_compile=True)
    def run_step(gain: tf.Tensor, *inputs: tf.Tensor) -> tf.Tensor:
        if is_update:
            loss = optimizer.scale_loss(gain) + 1
            gradients = list(inputs)
        else:
            with tf.GradientTape() as tape:
                loss = task.loss(task.model, inputs, tasks.compute_local_mean)
                scaled = optimizer.scale_loss(loss * gain)
            gradients = tape.gradient(scaled, variables)
        optimizer.apply(gradients, variables)
        return loss

    def describe_argument(role: str, value: Any, **fields: Any) -> dict[str, Any]:
        return {"role": role, "shape": list(value.shape), "dtype": tf.as_dtype(value.dtype).name, **fields}

    # The mock CUDA driver computes no value, so those that do not start at 0 are given here.
    known: list[tuple[Any, str, int | None, float]] = [(adam.iterations, "iterations", None, 0)]
    known += [(adam.learning_rate, "rate", None, _LEARNING_RATE)]
    if optimizer is not adam:
        known.append((optimizer.dynamic_scale, "scale", None, optimizer.initial_scale))
    for role, members in {"weight": variables, "statistic": task.model.variables, "slot": adam.variables}.items():
        known += [(v, role, i, int(v.name in ("gamma", "moving_variance"))) for i, v in enumerate(members)]
    inputs = [tf.constant(1.0), *map(tf.constant, batch)]
    arguments = [describe_argument("gain", np.float32(1), initial=1)]
    arguments += [describe_argument("input", array, most=float(array.max())) for array in batch]
    traced = run_step.get_concrete_function(*inputs)
    known += [(v, "counter", None, 0) for v in traced.variables]
    for handle in traced.captured_inputs:
        variable, role, position, initial = next(
            each for each in known if tasks.get_tf_variable(each[0]).handle is handle
        )
        arguments.append(describe_argument(role, variable, position=position, initial=initial))
    text, replaces = export_stablehlo(run_step, inputs)
    stored = {
        "note": task.note,
        "is_update": is_update,
        "arguments": arguments,
        "replaces": replaces,
        "stablehlo": text,
    }
    (directory / f"{name}.{implementation}.json").write_text(json.dumps(stored))


def work(job: SaveJob, channel: Channel) -> None:
    keras.config.set_dtype_policy("mixed_float16")
    for name in job.names:
        for implementation in WRAPPERS:
            channel.send(protocol.Started(f"{name}, {implementation}"))
            save_program(Path(job.output_directory), name, implementation)
