"""The worker of `parity`: trains each task on one device count, and stores what each step did."""

import functools
import math
from pathlib import Path

import numpy as np
import tensorflow as tf

import lossscale
from lossscale_bench import files, protocol
from lossscale_bench.cases import PARITY
from lossscale_bench.worker.channel import Channel
from lossscale_bench.worker.devices import Devices
from lossscale_bench.worker.experiments.parity_training import ParityTraining, reduce_naively
from lossscale_bench.worker.experiments.task_sources import FileSource, FunctionSource, TaskSource
from lossscale_bench.worker.saved_model import SavedModel


def choose_batch_sizes(device_counts: list[int], step_count: int) -> list[int]:
    """Even shards come first, then uneven and empty ones, so the first step that differs indicates the cause."""
    multiple = math.lcm(*device_counts)
    full = multiple * math.ceil(16 / multiple)
    cycle = [full, full, full - 3, full, 5, full, full, 1]
    return [cycle[index % len(cycle)] for index in range(step_count)]


def work(job: protocol.ParityJob, channel: Channel) -> None:
    devices = Devices(job.device_type, job.device_count)
    tf.config.experimental.enable_tensor_float_32_execution(False)
    tf.config.experimental.enable_op_determinism()
    sources: list[TaskSource] = [FunctionSource(name, PARITY, "parity") for name in job.tasks]
    if job.saved:
        sources = [FileSource(SavedModel.from_files(job.saved).check())]
    for index, source in enumerate(sources):
        load_task = functools.partial(source.load_task, job.dtype_policy)
        done = {reduction for name, reduction in job.completed if name == source.name}
        # On one device the two reductions are identical.
        for reduction in ["lossscale"] if devices.count == 1 else ["lossscale", "naive"]:
            if done & {reduction, "own"}:
                continue
            channel.send(protocol.Started(f"{source.name} ({reduction})"))
            template = load_task()
            reduce = lossscale.reduce_loss if reduction == "lossscale" else reduce_naively
            training = ParityTraining(source.name, load_task, template, devices, reduce)
            arrays, fields = training.run(choose_batch_sizes(job.device_counts, job.steps))
            label = "own" if template.feed else reduction
            done.add(label)
            path = Path(job.trace_directory, f"{index}-{devices.count}-{label}.npz")
            with files.replace_atomically(path) as temporary_path:
                np.savez(temporary_path, **arrays)
            keys = {"task": source.name, "devices": devices.count, "reduction": label, "file": path.name}
            channel.send(protocol.TraceRecorded(keys | fields))
            if template.feed and devices.count > 1:
                channel.send(protocol.Progress(1))  # For the naive reduction, which a train_step does not have.
