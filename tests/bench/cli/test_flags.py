"""Which cases flags select, and how invalid flags are rejected."""

import os
import re
import subprocess
import sys

import pytest

from lossscale_bench.cli import main
from lossscale_bench.runner import host
from tests.support.run_factory import ENVIRONMENT, run_cli

SWEEP = (
    "batch_size benchmark_filter counts_only device_type devices gradient_type implementation list loss_scaling "
    "memory mode optimizer out processes profile quick resume rounds seconds size stand_in_gpus timeout workload"
)
FLAGS = {
    "run": f"{SWEEP} label",
    "releases": f"{SWEEP} env latest_keras list_environments python remove_environment tensorflow threshold",
    "report": "order out threshold",
    "compare": "format metric out strict threshold",
    "parity": "device_type devices dtype_policy out steps task timeout tolerance",
    "numerics": "device_type out seeds steps task timeout",
}


def list_cases(capsys, *flags):
    assert run_cli("run", "--list", "--device_type=CPU", *flags) == 0
    return capsys.readouterr().out.splitlines()


def test_quick_holds_tensorflows_15_cases_their_baselines_and_the_autoencoder(capsys):
    cases = [line.split("/") for line in list_cases(capsys, "--quick") if "unsupported" not in line]
    prefixes = [f"optimizer_1_CPU_{m}" for m in ("eager", "tf_function", "graph")] + [
        f"gradient_tape_1_CPU_{m}" for m in ("eager", "tf_function")
    ]

    def list_names(workload, *implementations):
        return sorted(
            name for job, _, implementation, name in cases if job == workload and implementation in implementations
        )

    assert list_names("scalars", "bare", "lossscale") == sorted(
        f"{w}_{s}" for w in prefixes for s in ("no_loss_scaling", "fixed", "dynamic")
    )
    assert list_names("scalars", "stock") == sorted(f"{w}_{s}" for w in prefixes[:3] for s in ("fixed", "dynamic"))
    assert list_names("scalars", "compiled") == sorted(f"{w}_no_loss_scaling" for w in prefixes[:3])
    assert list_names("autoencoder", "stock") == [
        f"optimizer_1_CPU_{mode}_{scale}" for mode in ("fit", "tf_function") for scale in ("dynamic", "fixed")
    ]


def test_default_has_real_models_and_fit_until_a_flag_names_the_work(capsys):
    def list_lossscale_cases(*flags):
        cases = [line.split("/") for line in list_cases(capsys, *flags)]
        return {f"{job} {name}" for job, _, implementation, name in cases if implementation == "lossscale"}

    assert list_lossscale_cases() >= {
        f"{job} optimizer_1_CPU_fit_dynamic" for job in ("scalars", "resnet50", "transformer")
    }
    assert list_lossscale_cases() >= {"transformer optimizer_2_CPU_fit_dynamic", "dense optimizer_2_CPU_graph_dynamic"}
    assert {name[-15:] for name in list_lossscale_cases("--devices=2", "--loss_scaling=fixed") if "fit" in name} == {
        "2_CPU_fit_fixed"
    }
    assert list_lossscale_cases("--gradient_type=gradient_tape") == {"scalars gradient_tape_1_CPU_tf_function_dynamic"}
    for flag, job in {"--mode=fit": "scalars", "--size=9": "scalars-size9", "--workload=weights": "weights"}.items():
        assert {name.split()[0] for name in list_lossscale_cases(flag)} == {job}


def test_default_on_a_cluster_runs_across_its_hosts(capsys, monkeypatch):
    monkeypatch.setattr(host, "get_cluster", lambda: host.Cluster(2))
    across = {line.rpartition("/")[2] for line in list_cases(capsys) if "/lossscale/" in line and "hosts" in line}
    assert across == {"optimizer_2_CPU_tf_function_dynamic_on_2_hosts"}


def test_ids_are_unique_and_baselines_come_along(capsys):
    ids = list_cases(
        capsys,
        "--workload=scalars,weights,my.model:task",
        "--optimizer=keras_adam",
        "--mode=graph",
        "--size=200,9",
        "--batch_size=4",
        "--loss_scaling=logmax",
    )
    assert len(ids) == len(set(ids))
    assert {line.split("/")[0] for line in ids} == {
        "scalars",
        "scalars-size9",
        "weights-size200",
        "weights-size9",
        "my.model:task-batch4",
    }
    assert "scalars/keras_adam/bare/gradient_tape_2_CPU_graph_no_loss_scaling" in ids


@pytest.mark.parametrize(
    "pattern, count",
    [
        ("scalars", 70),
        (r"LossScaleBenchmark\.benchmark_gradient_tape", 30),
        ("lossscale/optimizer_2_CPU_eager_fixed", 3),
    ],
)
def test_benchmark_filter(capsys, pattern, count):
    assert len(list_cases(capsys, f"--benchmark_filter={pattern}")) == count


@pytest.mark.parametrize("pattern, selected", [("lossscale", {"lossscale", "compiled"}), ("stock", {"stock"})])
def test_benchmark_filter_on_an_implementation_selects_no_other(capsys, pattern, selected):
    assert {line.split("/")[2] for line in list_cases(capsys, f"--benchmark_filter={pattern}")} == {"bare", *selected}


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("run --mode=fast", "eager, tf_function, graph, xla"),
        ("run --mode=", "eager, tf_function"),
        ("run --workload=mnist", "module:function"),
        ("run --device_type=TPU", "auto|GPU|CPU"),
        ("run --devices=0", "from 1 up"),
        ("run --devices=999 --device_type=CPU", f"{host.count_cores()} cores"),
        ("run --processes=0", "processes"),
        ("run --timeout=nan", "above 0"),
        ("run --benchmark_filter=(", "regular expression"),
        ("run --benchmark_filter=nothing --device_type=CPU", "matches nothing"),
        ("run --benchmark_filter=worker --device_type=CPU", "matches nothing"),
        ("run --quik", "--quick"),
        ("run --stand_in_gpus=17", "stand_in_gpus"),
        ("run --stand_in_gpus=2 --devices=4", "has 2 GPUs"),
        ("run --stand_in_gpus=1 --device_type=CPU", "--counts_only"),
        ("run --rehearse_gpus=1 --stand_in_gpus=1", "runs on the CPU"),
        ("run --rehearse_gpus=2 --devices=4", "has 2 GPUs"),
        ("run --counts_only --memory", "counts alone"),
        ("run eager", "only flags"),
        ("run --resume", "run.json"),
        ("parity --task=video", "image, lstm"),
        ("parity --devices=1", "above 1"),
        ("releases --device_type=CPU", "--tensorflow"),
        ("releases --tensorflow=newest", "versions such as"),
        ("releases --env=keras==3.9", "LABEL=REQUIREMENTS"),
        ("releases --python=/no/such/python", "not a program"),
        ("compare a", "two runs"),
        ("compare a b --threshold=5", "5%"),
        ("walk", "invalid choice: 'walk'"),
    ],
)
def test_usage_error_names_the_cause_and_starts_nothing(arguments, message, capsys, tmp_path):
    assert run_cli(*arguments.split(), f"--out={tmp_path / 'out'}") == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", main.COMMANDS)
def test_flags_stay_and_help_lists_them(command, capsys):
    assert run_cli(command, "--help") == 0
    text = capsys.readouterr().out
    assert f"Example: lossscale {command}" in text
    assert set(re.findall(r"^  --(\w+)", text, re.MULTILINE)) >= set(FLAGS.get(command, "out").split())


def test_help_imports_no_slow_module():
    """It defines every command's flags."""
    command = [sys.executable, "-X", "importtime", "-m", "lossscale_bench", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT, check=True)
    assert all(name in process.stdout for name in main.COMMANDS)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert not imported & {"tensorflow", "pandas", "numpy"}


def test_paths_may_stand_between_flags(monkeypatch):
    seen = []
    monkeypatch.setattr(
        "lossscale_bench.cli.compare.main", lambda v, *paths: seen.append((v.strict, v.out, paths)) or 0
    )
    assert run_cli("compare", "a b", "--strict", "--out", "o", "c", "--nostrict", "--", "-d") == 0
    assert seen == [(False, "o", ("a b", "c", "-d"))]


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """A fake nvidia-smi that lists two GPUs, one of them in use."""
    gpu = "Test GPU, 580.1, 81559 MiB, 1980 MHz, 2619 MHz, 345 MHz"
    (tmp_path / "nvidia-smi").write_text(
        f'#!/bin/sh\ncase "$1" in *apps*) echo 4242;; *) echo "{gpu}"; echo "{gpu}";; esac\n'
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")


@pytest.mark.usefixtures("driver")
def test_gpus_that_tensorflow_cannot_see_are_an_error(capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert run_cli("run", "--list") == 2
    assert "lists 2 GPU(s), but TensorFlow sees none" in capsys.readouterr().err


@pytest.mark.usefixtures("driver")
def test_gpu_host(capsys, monkeypatch):
    monkeypatch.setattr(host, "_count_visible_gpus", lambda python: 2)
    assert [p["devices"] for p in host.list_placements("auto", None)] == [1, 2]
    assert run_cli("run", "--devices=8") == 2
    assert "has 2 GPUs" in capsys.readouterr().err
    assert host.describe_host().summary.startswith("2 x Test GPU")
    assert host.describe_host().gpus[0]["driver_version"] == "580.1"
    assert any("using a GPU" in warning for warning in host.find_disturbances("GPU"))


def test_secrets_are_not_recorded(monkeypatch):
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "2")
    monkeypatch.setenv("TF_TOKEN_app", "hidden")
    assert host.get_recorded_variables()["TF_NUM_INTRAOP_THREADS"] == "2"
    assert "TF_TOKEN_app" not in host.get_recorded_variables()
