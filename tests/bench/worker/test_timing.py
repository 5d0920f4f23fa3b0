import random
import statistics

import pytest

from lossscale_bench.worker.timing import Timer


class FakeMachine:
    """A fake clock. Each case's first step here is slow, as a cold one is."""

    def __init__(self, **seconds):
        self.now = 0.0
        self.announced = []
        self.seconds = seconds
        self.cold = set(seconds)

    def measure(self, rounds, budget, slices=1):
        def create_runner(name):
            def run(steps):
                self.now += steps * self.seconds[name] + 0.02 * (name in self.cold)
                self.cold.discard(name)

            return run

        timer = Timer(rounds, budget, random.Random(0), self.announced.append, clock=lambda: self.now, slices=slices)
        return timer.measure_interleaved({name: create_runner(name) for name in self.seconds})


def test_warm_up_is_kept_apart_and_sizes_the_rounds():
    timings = FakeMachine(fast=0.003, slow=0.2).measure(6, 99)
    assert timings["fast"].seconds == pytest.approx([0.003] * 6)
    assert timings["slow"].seconds == pytest.approx([0.2] * 6)
    assert (timings["fast"].steps_per_round, timings["slow"].steps_per_round) == (17, 1)
    assert timings["slow"].warmup_seconds == pytest.approx(0.22)


def test_every_round_has_every_case_in_a_shuffled_order():
    machine = FakeMachine(a=0.1, b=0.1, c=0.1)
    machine.measure(20, 99)
    rounds = [tuple(machine.announced[i : i + 3]) for i in range(3, 63, 3)]
    assert all(sorted(order) == ["a", "b", "c"] for order in rounds)
    assert len(set(rounds)) > 3


@pytest.mark.parametrize("budget, rounds", [(0.1, 5), (7.5, 8)])
def test_budget(budget, rounds):
    assert len(FakeMachine(a=1.0).measure(30, budget)["a"].seconds) == rounds


def test_slices_interleave_the_cases_and_leave_their_times_alone():
    machine = FakeMachine(fast=0.001, middle=0.013, slow=0.2)
    timings = machine.measure(6, 99, slices=10)
    assert [machine.announced[3:].count(name) for name in timings] == [6 * 10, 6 * 4, 6]
    for name, timing in timings.items():
        assert timing.seconds == pytest.approx([machine.seconds[name]] * 6)


@pytest.mark.parametrize("period", [2, 3, 4, 10])
def test_a_cost_that_few_steps_pay_is_timed_in_full(period):
    now, step_count = 0.0, 0

    def run(steps):
        nonlocal now, step_count
        for _ in range(steps):
            step_count += 1
            now += 0.002 + 0.0005 * period * (step_count % period == 0)

    timer = Timer(200, 99, random.Random(0), clock=lambda: now, slices=10)
    assert statistics.median(timer.measure_interleaved({"a": run})["a"].seconds) == pytest.approx(0.0025, rel=0.04)


def test_builds_share_the_rounds():
    machine = FakeMachine(a=0.1)
    timer = Timer(30, 99, random.Random(0), clock=lambda: machine.now)

    def run(steps):
        machine.now += 0.1 * steps

    timings = timer.measure_interleaved({"a": run}, timer.measure_interleaved({"a": run}, builds=3), builds=3)
    assert timings["a"].seconds == pytest.approx([0.1] * 20)
