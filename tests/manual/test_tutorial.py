"""The tutorial's commands, as a reader types them. tests/library/test_manual.py runs its Python."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd

ROOT = Path(__file__).parents[2]


def test_commands_measure_recommend_and_then_stop_a_deeper_model(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text()
    for name, source in re.findall(r"```python title=(\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(source)
    command = f'python() {{ {shlex.quote(sys.executable)} "$@"; }}; lossscale() {{ python -m lossscale_bench "$@"; }}'
    script = "\n".join([command, *re.findall(r"```sh\n(.*?)```", page, re.DOTALL)])
    environment = {**os.environ, "PYTHONPATH": f"{ROOT}:{ROOT / 'benchmarks'}"}
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    base = pd.read_csv(tmp_path / "base/summary.csv").set_index(["policy", "implementation"]).sort_index()
    assert set(zip(base.optimizer, base["mode"], base.status)) == {("own", "fit", "ok")}
    assert base.loc[("mixed_float16", "lossscale"), ["overhead", "over_float32"]].notna().all()
    held = 3 * 4 * (65 * 64 + 65 * 10)  # The weights and AdamW's two slots, and none of the data.
    assert base.device_peak_bytes.between(held, 4 * held).all()
    assert "Keras's train_step with its own loss and metrics and its own AdamW" in done.stdout
    advice = json.loads((tmp_path / "study/advice.json").read_text())["digits"]
    assert f"Use {advice['recommended']} on this host" in done.stdout
    assert all(advice[key][policy] > 0 for key in ("step_seconds", "peak_bytes") for policy in advice["trains"])
    assert (tmp_path / "base/report.html").exists()
    assert f"{len(base)} regression" in done.stdout
    assert done.stdout.endswith("stopped with status 1\n")
