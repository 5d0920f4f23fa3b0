"""The jobs that count and time one group of cases in a worker, and that measure one case in isolation."""

import contextlib
import dataclasses
import gc
import random
import statistics
import time
from pathlib import Path
from typing import Any

import tensorflow as tf

from lossscale_bench import protocol
from lossscale_bench.cases import Case
from lossscale_bench.worker import entry, timing
from lossscale_bench.worker.case_runner import CaseRunner, collect_garbage
from lossscale_bench.worker.channel import Channel
from lossscale_bench.worker.counters import launches, step_counts, xla_programs
from lossscale_bench.worker.steps.case_step import Step, ValidationBatch
from lossscale_bench.worker.steps.offloading import StepOffloader, is_out_of_memory
from lossscale_bench.worker.validation import adam_step, references

# Rebuilding the cases averages over the variance between builds. Above this, a new process does that as cheaply.
_MAXIMUM_REBUILD_SECONDS = 3.0


def time_cases(job: protocol.TimingJob, channel: Channel) -> None:
    getattr(LossScaleBenchmark(job, channel), f"benchmark_{job.cases[0].gradient_type}")()


def count_cases(job: protocol.CountingJob, channel: Channel) -> None:
    _CaseCounter(job, channel).count_cases()


def measure_isolated_case(job: protocol.IsolatedJob, channel: Channel) -> None:
    _IsolatedRunner(job, channel).measure_case()


class _CaseCounter(CaseRunner):
    """Counts without timing or checking the steps, since the mock driver computes nothing."""

    def __init__(self, job: protocol.CountingJob, channel: Channel) -> None:
        super().__init__(job, channel)
        self._job = job
        self._dump_directory = xla_programs.DumpDirectory(Path(job.dump_directory))

    def count_cases(self) -> None:
        self._start_case(None)
        if self._job.measure_memory:
            self._devices.reserve_memory(include_cpu=True)
        for case in self._cases:
            self._try_case(case, self._count_case, case)
        self._finish_job()

    def _count_case(self, case: Case) -> None:
        collect_garbage()  # Otherwise all the models of a group would be resident at once.
        before = self._devices.get_allocated_bytes(include_cpu=True) if self._job.measure_memory else {}
        with contextlib.closing(Step(case, self._devices, self._saved)) as step:
            self._send_description(case, step.task)
            self._dump_directory.clear()  # Earlier programs are not this step's.
            launches.prepare_counting(step)
            step.prepare()
            step.run(1)
            sample: dict[str, Any] = {
                "seconds": [],
                **step_counts.count_step(step, self._dump_directory, with_launches=True),
            }
            if before:
                collect_garbage()
                sample["device_peak_bytes"] = self._devices.measure_peak_bytes(lambda: step.run(1), before) or None
        self._channel.send(protocol.SampleMeasured(case.case_id, sample))


class _IsolatedRunner(CaseRunner):
    """Runs a few steps with nothing else in the process, to measure its memory and its cold start."""

    def measure_case(self) -> None:
        self._start_case(None)
        self._devices.reserve_memory()
        gc.disable()
        self._try_case(self._cases[0], self._measure_steps, self._cases[0])
        self._finish_job()

    def _measure_steps(self, case: Case) -> None:
        step = Step(case, self._devices, self._saved, ValidationBatch(step_count=0))
        start = time.perf_counter()
        step.prepare()
        step.run(1)
        first_step_seconds = time.perf_counter() - start
        step.run(9)
        measurement = {
            "first_step_seconds": first_step_seconds,
            "device_peak_bytes": self._devices.measure_peak_bytes(lambda: step.run(1)),
            "peak_bytes": entry.get_peak_bytes(),
        }
        self._channel.send(protocol.IsolatedMeasured(case.case_id, measurement))


class LossScaleBenchmark(CaseRunner, tf.test.Benchmark):
    """Times a case and its baselines, interleaved, in one process. That process is one sample."""

    def __init__(self, job: protocol.TimingJob, channel: Channel) -> None:
        super().__init__(job, channel)
        self._job = job
        self._dump_directory = xla_programs.DumpDirectory(Path(job.dump_directory)) if job.dump_directory else None
        self._references: dict[str, references.Reference] = {}
        self._samples = {case: {"costs": {}, **job.counted.get(case.case_id, {})} for case in self._cases}
        self._steps: dict[str, Step] = {}  # Of the current build, by case id.
        self._offloader: StepOffloader | None = None
        first = self._cases[0]
        self._shuffler = random.Random(f"{job.process} {first.get_unscaled().case_id}")
        self._timer = timing.Timer(
            job.rounds,
            job.seconds,
            self._shuffler,
            self._start_case,
            self._devices.average_over_hosts,
            wait_at_barrier=channel.wait_at_barrier,
        )
        # Otherwise each slice would pay for filling and draining a pipeline: the GPU's, the network's or fit's.
        if not first.chooses_as_gpu and first.hosts == 1 and first.mode != "fit":
            self._timer.slices = timing.SLICES

    def benchmark_optimizer(self) -> None:
        self._measure_cases()

    def benchmark_gradient_tape(self) -> None:
        self._measure_cases()

    def _start_case(self, case_id: str | None) -> None:
        super()._start_case(case_id)
        step = self._steps.get(case_id or "")
        if self._offloader and step and self._offloader.make_resident(step):
            step.run(1)  # The devices were idle during the copies.

    def _measure_cases(self) -> None:
        self._start_case(None)
        self._devices.reserve_memory()
        self._shuffler.shuffle(self._cases)
        # As in timeit. A full collection would be attributed to one case, and traverse the graphs of all.
        gc.disable()
        self._create_references()
        collect_garbage()
        # XLA's initialization belongs to no case.
        tf.function(lambda x: x + 1, jit_compile=True, autograph=False)(tf.ones([2]))
        if self._job.time_first_steps and self._devices.device_type == "GPU":
            for case in self._cases:
                self._try_case(case, self._autotune_case, case)
            collect_garbage()
        if self._cases:
            self._time_builds()
        self._finish_job()

    def _create_references(self) -> None:
        """If the workload fails in one policy, the cases of the others still run."""
        factory = references.ReferenceFactory(self._devices, self._saved)
        for policy in sorted({case.policy for case in self._cases}):
            cases = [case for case in self._cases if case.policy == policy]
            try:
                self._references[policy] = factory.create_reference(cases[0], self._send_description)
            except Exception as error:
                self._drop_cases(cases, error)

    def _autotune_case(self, case: Case) -> None:
        """Runs a disposable build of `case`. It is alone on the GPUs, so its peak memory is measured too.

        A GPU autotunes each product and convolution the first time that the process runs it. Without this, the first
        case would pay that time for all.
        """
        collect_garbage()
        before = self._devices.get_allocated_bytes()
        with contextlib.closing(Step(case, self._devices, self._saved)) as step:
            step.prepare()
            step.run(1)
            self._samples[case]["device_peak_bytes"] = self._devices.measure_peak_bytes(lambda: step.run(1), before)

    def _time_builds(self) -> None:
        wait_at_barrier = self._channel.wait_at_barrier
        timings: dict[str, timing.Timing] = {}
        round_counts: list[int] = []  # One for each build.
        build_count = max(1, min(self._job.builds, self._job.rounds // timing.MIN_ROUNDS))
        while len(round_counts) < build_count:
            if round_counts:
                self._shuffler.shuffle(self._cases)
                self._discard_steps()
            # The workers of a comparison build concurrently, unless the first steps are timed.
            is_first_timed = not round_counts and self._job.time_first_steps
            wait_at_barrier(0.0, is_first_timed)
            start = time.perf_counter()
            self._build_steps(is_first_timed)
            build_seconds = self._devices.average_over_hosts(wait_at_barrier(time.perf_counter() - start))
            if build_seconds > _MAXIMUM_REBUILD_SECONDS and not round_counts:
                build_count = 1
            runs = {case_id: step.run for case_id, step in self._steps.items()}
            timings = self._timer.measure_interleaved(runs, timings, build_count)
            round_counts.append(max((len(each.seconds) for each in timings.values()), default=0) - sum(round_counts))
            wait_at_barrier(0.0, False)
            for case in self._cases:
                self._try_case(case, adam_step.check_nothing_was_skipped, self._steps[case.case_id])
        for case in self._cases:
            sample = self._samples[case] | dataclasses.asdict(timings[case.case_id])
            sample["examples"] = self._references[case.policy].examples
            sample["builds"] = round_counts if build_count > 1 else None
            self._try_case(case, self._send_sample, self._steps[case.case_id], sample)

    def _discard_steps(self) -> None:
        while self._steps:
            self._steps.popitem()[1].close()
        if self._offloader:
            self._offloader = StepOffloader()
        collect_garbage()

    def _build_steps(self, is_first_timed: bool) -> None:
        """Starts again with offloading if the cases do not fit on the devices together."""
        if not self._try_building_steps(is_first_timed):
            self._offloader = StepOffloader()
            self._discard_steps()
            self._try_building_steps(is_first_timed)

    def _try_building_steps(self, is_first_timed: bool) -> bool:
        """Returns False if a case ran out of memory that offloading could free."""
        can_offload = self._offloader is None and len(self._cases) > 1 and self._devices.hosts == 1
        actions = [lambda case: self._build_step(case, is_first_timed)]
        if can_offload and self._devices.device_type == "GPU":
            actions.append(lambda case: self._steps[case.case_id].run(1))  # Each must also fit beside the later ones.
        for action in actions:
            for case in self._cases:
                self._start_case(case.case_id)
                try:
                    action(case)
                except Exception as error:
                    if can_offload and is_out_of_memory(error):
                        return False
                    self._steps.pop(case.case_id, None)
                    self._drop_cases([case], error)
        return True

    def _build_step(self, case: Case, is_first_timed: bool) -> None:
        """Builds `case` and checks its first step."""
        reference = self._references[case.policy]
        if self._offloader:
            self._offloader.offload_resident()
            collect_garbage()
        step = Step(case, self._devices, self._saved, reference.validation_batch)
        self._steps[case.case_id] = step
        if self._dump_directory:
            self._dump_directory.clear()
        start = time.perf_counter()
        step.prepare()
        trace_seconds = time.perf_counter() - start
        reference.initialize_step(step)
        start = time.perf_counter()
        step.run(1)
        first_step_seconds = trace_seconds + time.perf_counter() - start
        reference.check_first_step(step)
        if is_first_timed:
            self._samples[case]["first_step_seconds"] = first_step_seconds
            if self._job.count_operations:
                self._samples[case] |= step_counts.count_step(step, self._dump_directory)
        if self._offloader:
            self._offloader.make_resident(step)

    def _send_sample(self, step: Step, sample: dict[str, Any]) -> None:
        case_id = step.case.case_id
        if trace_directory := self._job.profile.get(case_id):
            sample |= step_counts.profile_step(step, trace_directory)
        sample["worker_peak_bytes"] = entry.get_peak_bytes()
        medians = [*self._job.earlier_medians.get(case_id, ()), statistics.median(sample["seconds"])]
        extras = {"processes": len(medians)}
        if "first_step_seconds" in sample:
            extras["first_step_seconds"] = sample["first_step_seconds"]
        self.report_benchmark(
            name=case_id,
            iters=len(sample["seconds"]) * sample["steps_per_round"],
            wall_time=statistics.geometric_mean(medians),
            cpu_time=sample["cpu_seconds"],
            extras=extras,
        )
        self._channel.send(protocol.SampleMeasured(case_id, sample))
