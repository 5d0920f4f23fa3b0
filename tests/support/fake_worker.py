"""A worker without TensorFlow. It speaks the real protocol and runs the real timer, on a fake clock.

A step's cost comes from the package `planted`, which `create_repository` commits, or else is a constant.
"""

import dataclasses
import importlib
import importlib.util
import os
import random
import sys
from pathlib import Path

from lossscale_bench import protocol
from lossscale_bench.worker import entry, timing


def get_injected_value(name, default):
    module = importlib.util.find_spec("planted") and importlib.import_module("planted")
    return getattr(module, name, default)


def get_costs(case):
    extra_ops = get_injected_value("OPS", 0) if case.implementation == "lossscale" else 0
    return {"ops": 10 + extra_ops}


def send_sample(channel, case, sample):
    if reason := get_injected_value("FAILS", os.environ.get("FAKE_WORKER_FAILURE")):
        sys.stdout.buffer.write(os.fsencode(reason))
        sys.stdout.flush()
        channel.send(protocol.CaseFailed(case.case_id, reason))
    else:
        channel.send(protocol.SampleMeasured(case.case_id, sample))


def count_cases(job, channel):
    for case in job.cases:
        channel.send(protocol.Started(case.case_id))
        send_sample(channel, case, {"seconds": [], "costs": get_costs(case)})


def time_cases(job, channel):
    name = get_injected_value("NAME", "")
    if name == os.environ.get("FAKE_WORKER_CRASH") and channel.launch.in_lockstep:
        os._exit(9)
    generator = random.Random(f"{name} {job.process}")
    now = 0.0

    def build_step(case):
        channel.send(protocol.Started(case.case_id))
        slowdown = get_injected_value("SLOWDOWN", 1) if case.implementation == "lossscale" else 1
        noise = get_injected_value("NOISE", {}).get(case.implementation, 0.003)
        seconds = 0.01 * get_injected_value("MACHINE", 1) * slowdown * generator.lognormvariate(0, noise)

        def run_steps(step_count):
            nonlocal now
            now += step_count * seconds

        return run_steps

    def wait_at_barrier(value, exclusive=True):
        value = channel.wait_at_barrier(value, exclusive)
        if log := os.environ.get("FAKE_WORKER_LOG"):
            with Path(log).open("a") as file:
                file.write(name)
        return value

    steps = {case.case_id: build_step(case) for case in job.cases}
    timer = timing.Timer(job.rounds, job.seconds, random.Random(0), clock=lambda: now, wait_at_barrier=wait_at_barrier)
    timings = timer.measure_interleaved(steps)
    for case in job.cases:
        costs = get_costs(case) if job.count_operations else {}
        send_sample(channel, case, {**dataclasses.asdict(timings[case.case_id]), "costs": costs})


def get_software():
    tensorflow = os.environ.get("FAKE_WORKER_TENSORFLOW", "2.22.0")
    return {"python": "3", "tensorflow": tensorflow, "keras": "3", "library": entry._hash_source("planted")}


if __name__ == "__main__":
    import lossscale_bench.worker

    sys.modules["lossscale_bench.worker.benchmark"] = lossscale_bench.worker.benchmark = sys.modules[__name__]
    entry._import_software = get_software
    entry.main()
