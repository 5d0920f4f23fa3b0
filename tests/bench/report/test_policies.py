"""The policy axis, and the rule that recommends a policy. No step runs."""

import dataclasses

import pytest

from lossscale_bench import cases
from lossscale_bench.analysis import recommendation, summary
from lossscale_bench.report.pages import policies
from tests.support.run_factory import BARE, OURS, PROCESS_FACTORS, make_run, run_cli

FLOAT32, BFLOAT16 = (dataclasses.replace(BARE, policy=policy) for policy in ("float32", "mixed_bfloat16"))
GB = 10**9


def test_only_float16_is_scaled_and_its_ids_stay(capsys):
    flags = "--workload=dense --mode=fit --devices=1 --device_type=CPU --loss_scaling=dynamic --implementation=stock"
    assert run_cli("run", "--list", *flags.split(), "--policy=float32,mixed_float16,mixed_bfloat16") == 0
    assert capsys.readouterr().out.split() == [
        "dense-float32/keras_adam/bare/optimizer_1_CPU_fit_no_loss_scaling",
        "dense/keras_adam/bare/optimizer_1_CPU_fit_no_loss_scaling",
        "dense/keras_adam/stock/optimizer_1_CPU_fit_dynamic",
        "dense-mixed_bfloat16/keras_adam/bare/optimizer_1_CPU_fit_no_loss_scaling",
    ]
    assert cases.group_cases([FLOAT32, OURS, BFLOAT16]) == [
        [FLOAT32, OURS, BFLOAT16]
    ]  # So they are interleaved in one process.


def make_summary(float16, bfloat16, memory=(GB, GB, GB)):
    run = make_run(
        {
            FLOAT32: [1.0] * 5,
            OURS: float16 if isinstance(float16, str) else float16 * PROCESS_FACTORS,
            BFLOAT16: bfloat16 * PROCESS_FACTORS,
        }
    )
    for result, peak in zip(run.results, memory):
        for sample in result.samples:
            sample.examples, sample.device_peak_bytes = 32, peak
    return summary.build_summary([run])


def test_time_throughput_and_memory_are_compared_with_float32():
    frame = make_summary(0.5, 2, (4 * GB, GB, 3 * GB))
    rows = frame.set_index("policy").loc[["mixed_float16", "mixed_bfloat16"]]
    assert list(rows.over_float32) == pytest.approx([-0.5, 1], abs=1e-3)
    assert list(rows.examples_per_second) == pytest.approx([64, 16], rel=1e-3)
    assert list(rows.device_peak_bytes_over_float32) == [-0.75, -0.25]
    (section,) = policies.build_sections(frame)
    assert "dynamic scale changes the step time by -50.0% and peak memory by -75.0%" in section.parts[0]


@pytest.mark.parametrize(
    "frame, verdict, expected, reason",
    [
        (make_summary(0.5, 0.7), "as well", "mixed_float16", "faster"),
        (make_summary(0.7, 0.5), "as well", "mixed_bfloat16", "faster"),
        (make_summary(3, 1.2), "as well", "float32", "slower"),
        (make_summary(0.945, 1), "as well", "float32", "no gain shown"),  # Its interval reaches 0.954.
        (make_summary(0.5, 1), "worse", "float32", "trains worse"),
        (make_summary(0.5, 1), "too noisy to tell", "float32", "training not shown"),
        (make_summary("out of memory", 1), "as well", "float32", "not timed"),
        (make_summary(1, 1, (GB, GB // 2, GB)), "as well", "mixed_float16", "smaller"),
        (make_summary(2, 1, (GB, GB // 2, GB)), "as well", "float32", "slower"),
        (make_summary(1, 1, (1000, 500, 1000)), "as well", "float32", "no gain shown"),
    ],
)
def test_a_policy_must_train_as_well_and_show_a_gain(frame, verdict, expected, reason):
    recipes = {policy: {"verdict": "as well", "code": policy} for policy in cases.POLICIES}
    recipes["mixed_float16"]["verdict"] = verdict
    advice = recommendation.recommend_policy({"recipes": recipes, "trains": {"float32": True}}, frame)
    assert (advice["recommended"], advice["recommended_code"]) == (expected, expected)
    assert (advice["reasons"]["mixed_float16"], advice["step_seconds"]["float32"]) == (reason, 1)
