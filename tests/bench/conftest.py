import json
import pkgutil
import sys
import types

import pytest

from lossscale_bench import protocol
from lossscale_bench.errors import UsageError
from lossscale_bench.runner import process
from tests.support.run_factory import ENVIRONMENT, run_cli, save_run_to


@pytest.fixture
def no_pictures(monkeypatch):
    """They take longer than all else, and other tests look at them."""
    monkeypatch.setattr("lossscale_bench.report.plots.drawing.Figure.savefig", lambda *_, **__: None)


@pytest.fixture
def compare(tmp_path, capsys):
    """Gives the exit status, each case's verdict, and the whole JSON, for runs or for paths."""

    def run(base, new, *flags):
        paths = [
            side if hasattr(side, "exists") else save_run_to(side, tmp_path / name)
            for name, side in (("base", base), ("new one", new))
        ]
        status = run_cli("compare", *paths, "--format=json", *flags)
        document = json.loads(capsys.readouterr().out)
        return status, {case["case_id"]: case["verdict"] for case in document["cases"]}, document

    return run


@pytest.fixture
def no_workers(monkeypatch):
    """A study's worker runs in this process, which has TensorFlow already. Give `stop` a text to interrupt it there."""
    state = {"stop": None, "begun": []}

    def stream_events(job, **_):
        run_job = pkgutil.resolve_name(job.entry_point)
        monkeypatch.setattr(sys.modules[run_job.__module__], "Devices", lambda *_: None)
        events = []
        error_to_raise = None

        def send_event(event):
            if isinstance(event, protocol.Started):
                if state["stop"] and state["stop"] in event.name:
                    raise KeyboardInterrupt
                state["begun"].append(event.name)
            events.append(protocol.decode_message(protocol.encode_message(event)))

        try:
            run_job(protocol.decode_message(protocol.encode_message(job)), types.SimpleNamespace(send=send_event))
        except KeyboardInterrupt as error:
            error_to_raise = error
        except UsageError as error:
            error_to_raise = process.WorkerError(str(error), None, "", is_usage_error=True)
        yield from events
        if error_to_raise:
            raise error_to_raise

    monkeypatch.setattr(process, "stream_events", stream_events)
    return state


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_OFFLINE", "1")


@pytest.fixture
def fake_workers(offline, monkeypatch):
    monkeypatch.setattr(process, "WORKER", "tests.support.fake_worker")
    monkeypatch.setattr("psutil.cpu_percent", lambda interval: 0)
