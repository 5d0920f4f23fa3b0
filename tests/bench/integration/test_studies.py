"""`parity` and `numerics`."""

import json
import re
import runpy
import shlex
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import lossscale
from examples import distiller, gan_model, vae
from lossscale_bench import cases, protocol
from lossscale_bench.store.schema import Sample
from lossscale_bench.worker.experiments import task_sources
from lossscale_bench.worker.steps import train_step
from tests.support.run_factory import ENVIRONMENT, ROOT, run_cli

FAILING_WORKLOADS = "tests.support.failing_workloads"


@pytest.fixture(autouse=True)
def python_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])


def test_parity_passes_ours_and_diagnoses_mistakes(tmp_path, monkeypatch, no_pictures):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "1")  # As on recent CPUs, where it breaks empty shards.
    causes = {
        "examples.my_task:with_a_factor_of_n": "a factor of N: the gradient is 2 times too large",
        f"{FAILING_WORKLOADS}:dropout": "dropout",
        f"{FAILING_WORKLOADS}:batch_norm": "unsynchronized batch normalization in norm",
    }
    assert (
        run_cli(
            "parity",
            f"--task=image,speech,metrics,{','.join(causes)}",
            "--devices=2",
            "--steps=8",
            "--device_type=CPU",
            f"--out={tmp_path}",
        )
        == 1
    )
    rows = pd.read_csv(tmp_path / "parity.csv").query("devices == 2").set_index(["task", "reduction"])
    for task in ("image", "speech", "metrics"):
        assert rows.weight_error[task, "lossscale"] < 1e-5 < 1e-3 < rows.weight_error[task, "naive"]
        assert "mean of means" in rows.cause[task, "naive"]
    assert rows.first_step["image", "naive"] == 3  # The first uneven batch.
    assert rows.metric_error["metrics", "lossscale"] < 1e-5
    for task, cause in causes.items():
        assert (rows.first_step[task, "lossscale"], rows.cause[task, "lossscale"][: len(cause)]) == (1, cause)
    assert rows.first_variable[f"{FAILING_WORKLOADS}:dropout", "lossscale"].startswith("m/last/")
    complete_csv = (tmp_path / "parity.csv").read_text()
    stored = json.loads((tmp_path / "study.json").read_text())
    last = stored["traces"].pop()
    (tmp_path / "study.json").write_text(json.dumps(stored))
    assert run_cli("report", tmp_path, f"--out={tmp_path / 'again'}") == 0
    assert (tmp_path / "again/parity.csv").read_text().splitlines() == complete_csv.splitlines()[:-1]
    jobs = []
    monkeypatch.setattr(
        "lossscale_bench.runner.process.stream_events",
        lambda job, **_: jobs.append(job) or [protocol.TraceRecorded(last)],
    )
    assert (run_cli("parity", "--resume", f"--out={tmp_path}"), (tmp_path / "parity.csv").read_text()) == (
        1,
        complete_csv,
    )
    assert [(job.device_count, len(job.completed)) for job in jobs] == [(2, 11)]


def test_parity_runs_the_train_step_of_compiled_models(tmp_path, no_pictures):
    module = "tests.support.compiled_workload"
    tasks = [f"{module}:create_exact_task", "examples.gan_model:task", f"{module}:create_default_task"]
    flags = [f"--task={','.join(tasks)}", "--devices=2", "--steps=8", "--device_type=CPU", f"--out={tmp_path}"]
    assert run_cli("parity", *flags) == 1
    rows = pd.read_csv(tmp_path / "parity.csv").query("devices == 2")
    assert (list(rows.reduction), list(rows.matches)) == (["own"] * 3, [True, False, False])
    _, gan, default = rows.itertuples()
    assert (gan.first_step, "randomness" in gan.cause) == (1, True)
    assert (default.first_step, "mean of means" in default.cause) == (3, True)  # The first uneven batch.


def test_divergence_is_a_result_and_a_broken_task_keeps_what_finished(tmp_path, capsys, no_workers):
    flags = [
        f"--task={FAILING_WORKLOADS}:diverges,{FAILING_WORKLOADS}:no_data",
        "--seeds=1",
        "--steps=4",
        "--device_type=CPU",
        f"--out={tmp_path}",
    ]
    assert run_cli("numerics", *flags) == 2
    assert "no_data returns has no data" in capsys.readouterr().err
    rows = pd.read_csv(tmp_path / "numerics.csv")
    assert (list(rows.loss_scaling), set(rows.status)) == (
        ["none", "none", "fixed", "dynamic", "logmax", "none"],
        {"diverged"},
    )
    assert "Safe fixed scales" in (tmp_path / "report.html").read_text()
    stored = (tmp_path / "study.json").read_text()
    assert "NaN" not in stored.replace('"NaN"', "")  # It is strict JSON.
    for broken, message in ((stored[:99], "cut off"), (stored.replace('"version":1', '"version":2'), "newer format")):
        (tmp_path / "study.json").write_text(broken)
        assert (run_cli("report", tmp_path, f"--out={tmp_path}"), message in capsys.readouterr().err) == (2, True)


@pytest.mark.parametrize("command", ["parity", "numerics"])
def test_ctrl_c_exits_130(tmp_path, monkeypatch, command):
    def interrupt(*args, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr("lossscale_bench.runner.process.stream_events", interrupt)
    assert run_cli(command, "--device_type=CPU", f"--out={tmp_path}") == 130


@pytest.fixture
def study_directory(tmp_path, monkeypatch, no_workers, no_pictures):
    """On a simulated host, where 16 bits are faster. The tutorial's test times them for real."""

    def record_samples(task, announce):
        for result in task.pending_results:
            seconds = {"float32": 4.0, "mixed_float16": 2.0, "mixed_bfloat16": 3.0}[result.case.policy]
            result.samples.append(Sample(process=task.process, seconds=[seconds] * 2, device_peak_bytes=1000))
        task.sweep.save()

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("lossscale_bench.runner.sweeps.run_task", record_samples)
    monkeypatch.setattr("lossscale_bench.runner.host.find_disturbances", lambda _: [])
    yield
    keras.config.set_dtype_policy("float32")


def run_program(program):
    Path("program.py").write_text(program)
    return runpy.run_path("program.py")


def test_the_manuals_command_gives_lines_that_train(study_directory, capsys):
    page = (ROOT / "docs/diagnosis.md").read_text()
    namespace = run_program(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    keras.config.set_dtype_policy("float32")
    command = shlex.split(re.search(r"^lossscale (numerics --model.*)", page, re.MULTILINE)[1])
    assert run_cli(*command, "--seeds=1", "--steps=100", "--device_type=CPU") == 0
    entry = json.loads(Path("sensors/advice.json").read_text())["sensors"]
    assert entry["trains"] == {"float32": True, "mixed_float16": False, "mixed_bfloat16": True}
    assert entry["keep_float32"] == ["product"]
    html = Path("sensors/report.html").read_text()
    printed, progress = capsys.readouterr()
    assert "was not trained in mixed_float16" in html
    percentages = re.findall(r"^ *(\d+)%", progress, re.MULTILINE)
    assert (percentages.index("100"), "advice: trial 1" in progress) == (len(percentages) - 1, True)
    assert html.index("keep_float32=") < html.index("<table")
    assert all(line in printed for line in entry["code"].splitlines())
    assert all(line in page for line in entry["code"].splitlines()[:-1])
    assert (entry["recommended"], entry["recommended_code"]) == ("mixed_float16", entry["code"])
    assert entry["step_seconds"] == pytest.approx({"float32": 4, "mixed_float16": 2, "mixed_bfloat16": 3})
    assert "Use mixed_float16 on this host, with a dynamic loss scale and product kept in float32" in printed
    assert json.loads(Path("sensors/speed/run.json").read_text())["settings"]["files"]["keep_float32"] == ["product"]
    assert run_cli("report", "sensors", "--out=again") == 0
    for name in ("report.html", "advice.json", "numerics.csv"):
        assert Path("again", name).read_text() == Path("sensors", name).read_text()
    model = run_program(entry["code"])["model"]
    assert [layer.name for layer in model.layers[1:] if layer.compute_dtype == "float32"] == ["product"]
    assert (
        model.fit(namespace["x"], namespace["y"], epochs=20, verbose=0).history["loss"][-1] < namespace["y"].var() / 5
    )


LAYER = """
import keras, tensorflow as tf

@keras.saving.register_keras_serializable("advice_test")
class Shift(keras.Layer):
    def call(self, x):
        return x + tf.ones([1])
"""


def test_model_whose_code_takes_only_float32_and_a_stop_in_the_search(study_directory, monkeypatch, no_workers, capsys):
    monkeypatch.setitem(cases.SCALES, "low", cases.ScaleSpec("FixedLossScale", {}, {"loss_scale": 8}))  # A new scale.
    no_workers["stop"] = "trial"
    shift = run_program(LAYER)["Shift"](name="shift")
    model = keras.Sequential([keras.Input([2]), shift, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.save("<b>$v1.2$.keras")
    x = np.random.default_rng(0).normal(size=(64, 2))
    np.savez("d.npz", x=x, y=x[:, 0])
    flags = ["--import=program", "--seeds=1", "--steps=4", "--device_type=CPU", "--out=out"]
    assert run_cli("numerics", "--model=<b>$v1.2$.keras", "--data=d.npz", *flags) == 130
    entry = json.loads(Path("out/advice.json").read_text())["<b>$v1.2$"]
    assert (entry["first_batch_keep_float32"], entry["keep_float32"], entry["finished"]) == (["shift"], [], False)
    assert entry["trains"]["mixed_bfloat16"] is False
    assert "has not been trained with" in Path("out/report.html").read_text()
    assert list(pd.read_csv("out/numerics.csv").status) == ["ok", *["error"] * 6]
    assert "<b>$" not in Path("out/report.html").read_text()
    no_workers.update(stop=None, begun=[])
    assert (run_cli("numerics", "--resume", "--seeds=2", "--out=out"), run_cli("parity", "--resume", "--out=out")) == (
        2,
        2,
    )
    data = Path("d.npz").read_bytes()
    np.savez("d.npz", x=x, y=x[:, 1])
    assert (run_cli("numerics", "--resume", "--out=out"), "has changed" in capsys.readouterr().err) == (2, True)
    Path("d.npz").write_bytes(data)
    assert run_cli("numerics", "--resume", "--out=out") == 0
    assert all("advice" in begun for begun in no_workers["begun"])  # No training was done twice.
    entry = json.loads(Path("out/advice.json").read_text())["<b>$v1.2$"]
    assert (entry["keep_float32"], entry["finished"], len(pd.read_csv("out/numerics.csv"))) == (["shift"], True, 7)


def run_numerics(*flags, step_count=8):
    assert run_cli("numerics", *flags, "--seeds=1", f"--steps={step_count}", "--device_type=CPU", "--out=out") == 0
    (entry,) = json.loads(Path("out/advice.json").read_text()).values()
    return entry, pd.read_csv("out/numerics.csv").set_index(["dtype_policy", "loss_scaling"])


@pytest.fixture
def dynamic_scale_only(monkeypatch):
    for name in ("fixed", "logmax"):
        monkeypatch.delitem(cases.SCALES, name)


def test_a_gan_trains_with_both_optimizers_wrapped_and_gets_lines_for_both(study_directory, dynamic_scale_only):
    entry, rows = run_numerics("--task=examples.gan_model:task")
    assert set(rows.status) == {"ok"}
    assert rows.final_scale["mixed_float16", "dynamic"] <= 2**15
    reference, *_ = json.loads(Path("out/study.json").read_text())["trainings"]
    assert reference["final_loss"] != reference["start_loss"]
    assert {probe["kind"] for probe in reference["probes"]} == {"weights", "activations"}
    assert entry["optimizer_count"] == 2
    source = task_sources.FunctionSource("examples.gan_model:task", {}, "numerics")
    info = train_step.inspect_train_step(source.load_task("mixed_float16"))
    model = gan_model.task()["model"]
    lines = source.format_code(info, "mixed_float16", [], "lossscale.DynamicLossScale()")
    exec("\n".join(lines), {"keras": keras, "lossscale": lossscale, "model": model})
    assert type(model.generator_optimizer) is type(model.discriminator_optimizer) is lossscale.LossScaleOptimizer


class UnscaledModel(keras.Sequential):
    """Its loss is finite in float16, but its own step divides by a squared norm that underflows to 0."""

    def train_step(self, batch):
        x, y = batch
        with tf.GradientTape() as tape:
            predictions = self(x)
            loss = self.compute_loss(x, y, predictions)
        tiny = tf.constant(1e-5, predictions.dtype)
        factor = tf.cast(tf.square(tiny) / tf.square(tiny + 0 * predictions[0, 0]), tf.float32)
        self.optimizer.apply([factor * each for each in tape.gradient(loss, self.weights)], self.weights)
        return {"loss": loss}


def create_unscaled_task():
    model = UnscaledModel([keras.Input([2]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    x = np.random.default_rng(0).normal(size=(64, 2))
    return {"model": model, "data": (x, x[:, :1])}


def test_a_fault_that_only_the_train_step_has_is_seen(study_directory, dynamic_scale_only, capsys):
    entry, rows = run_numerics(f"--task={__name__}:create_unscaled_task")
    assert (entry["trains"]["float32"], entry["trains"]["mixed_float16"]) == (True, False)
    assert list(rows.status["mixed_float16"]) == ["diverged", "error"]
    assert "applies model.optimizer without calling scale_loss" in " ".join(capsys.readouterr().out.split())
    assert "LossScaleOptimizer" not in entry["code"]


def test_a_saved_vae_without_targets_is_cured(study_directory, dynamic_scale_only):
    fields = vae.overflowing_task()
    fields["model"].save("vae.keras")
    np.savez("data.npz", x=np.concatenate(list(fields["data"].take(2))))
    entry, rows = run_numerics("--model=vae.keras", "--data=data.npz", "--import=examples.vae", step_count=40)
    assert (rows.status["float32", "none"], rows.status["mixed_float16", "dynamic"]) == ("ok", "diverged")
    assert (entry["trains"]["mixed_float16"], bool(entry["keep_float32"])) == (False, True)
    model = run_program(entry["code"])["model"]
    first, *_, last = model.fit(fields["data"], epochs=3, verbose=0).history["loss"]
    assert last < first < np.inf


def test_the_lines_for_no_scale_leave_the_optimizer_unwrapped(study_directory):
    source = task_sources.FunctionSource("examples.my_task:task", {}, "numerics")
    model = source.load_task("mixed_float16").model
    optimizer = keras.optimizers.SGD()
    exec("\n".join(source.format_code(None, "mixed_float16", [], None)), {"keras": keras, **locals()})
    assert model.optimizer is optimizer
    source = task_sources.FunctionSource("examples.distiller:task", {}, "numerics")
    info = train_step.inspect_train_step(source.load_task("mixed_float16"))
    model = distiller.task()["model"]
    assert type(model.optimizer) is keras.optimizers.LossScaleOptimizer
    exec("\n".join(source.format_code(info, "mixed_float16", [], None)), {"keras": keras, "model": model})
    assert type(model.optimizer) is keras.optimizers.Adam
