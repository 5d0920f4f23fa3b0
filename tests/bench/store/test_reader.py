"""Other tools' files, and files as users save them."""

import json
import os
import struct
import tracemalloc

import pytest

from lossscale_bench.errors import UsageError
from lossscale_bench.store import google_benchmark, reader
from tests.support.run_factory import (
    BARE,
    OURS,
    PROCESS_FACTORS,
    make_run,
    make_typical_times,
    run_cli,
    save_run_to,
    write_google_benchmark,
)

pytestmark = pytest.mark.usefixtures("no_pictures")


def write_rows(path, rows, **context):
    """Writes `rows` after a benchmark `a` of five repetitions."""
    rows = [{"name": "a", "real_time": t} for t in PROCESS_FACTORS] + rows
    path.write_text(json.dumps({"context": context, "benchmarks": rows}))
    return path


def test_aggregates_of_old_releases_are_no_cases(compare, tmp_path):
    rows = [{"name": f"a_{kind}", "real_time": time} for kind, time in (("mean", 1), ("median", 1), ("stddev", 0))]
    rows += [{"name": "a_BigO", "real_coefficient": 2, "big_o": "N"}, {"name": "a_RMS", "rms": 0.1}]
    rows += [{"name": name, "real_time": 1} for name in ("running_mean", "signal_RMS", "c_mean", "c_stddev")]
    path = write_rows(tmp_path / "old.json", rows)
    _, by_case, document = compare(path, path)
    assert by_case == {"a": "unchanged", "running_mean": "inconclusive", "signal_RMS": "inconclusive", "c": "missing"}
    assert "only aggregates" in document["cases"][2]["note"]


def test_a_skip_gives_its_reason_and_another_host_is_noticed(compare, tmp_path):
    base = write_rows(tmp_path / "a.json", [{"name": "b", "real_time": 1}], host_name="one", mhz_per_cpu=2000)
    skip = {"name": "b", "skipped": True, "skip_message": "no AVX", "real_time": 0}
    for context, cause in (({"host_name": "two"}, "one against two"), ({"num_cpus": 4}, "4 cores")):
        new = write_rows(tmp_path / "b.json", [skip], **context)
        for sides in ((base, new), (new, base)):
            assert any("no AVX" in case["note"] for case in compare(*sides)[2]["cases"])
        assert cause in compare(base, new)[2]["warnings"][0]
    assert compare(base, new, "--strict")[0] == 1


def test_names_that_are_not_text(compare, tmp_path):
    path = write_google_benchmark(
        tmp_path / os.fsdecode(b"\xff.json"), {"caf\udce9": PROCESS_FACTORS, "caf": PROCESS_FACTORS}
    )
    assert compare(path, path, f"--out={tmp_path / 'out'}")[:2] == (0, {r"caf\udce9": "unchanged", "caf": "unchanged"})


@pytest.mark.parametrize("style", ["indices", "shuffled", "repetitions", "aggregates"])
def test_families_of_one_name_are_not_pooled(compare, tmp_path, style):
    def write_families(name, *times):
        rows = []
        for family, time in enumerate(times):
            for i, jitter in enumerate(PROCESS_FACTORS):
                marks = {"repetitions": {"repetitions": 5, "repetition_index": i}, "aggregates": {}}
                rows.append({"name": "b", "real_time": time * jitter, **marks.get(style, {"family_index": family})})
            rows += [{"name": f"b_{kind}", "real_time": time} for kind in ("mean", "stddev") if style == "aggregates"]
        return write_rows(tmp_path / name, rows[::-1] if style == "shuffled" and name == "new" else rows)

    status, by_case, _ = compare(write_families("base", 100, 1), write_families("new", 100, 2))
    assert (status, by_case) == (1, {"b (family 2)": "regression", "a": "unchanged", "b": "unchanged"})


@pytest.mark.parametrize(
    "before, after, verdict",
    [(0, 0, "unchanged"), (0, 5, "regression"), (5, -1, "missing"), (5, float("nan"), "missing"), (5, None, "missing")],
)
def test_an_invalid_time_hides_no_other_benchmark(compare, tmp_path, before, after, verdict):
    base = write_google_benchmark(tmp_path / "a.json", {"odd": [before] * 5, "b": PROCESS_FACTORS})
    new = write_google_benchmark(tmp_path / "b.json", {"odd": [after] * 5, "b": 2 * PROCESS_FACTORS})
    assert compare(base, new)[:2] == (1, {"odd": verdict, "b": "regression"})


def test_an_entry_with_no_time_hides_no_other(compare, tmp_path):
    for name, factor in (("a", 1), ("b", 2)):
        timed = b"".join(b"\n\x0c\n\x01t\x21" + struct.pack("<d", factor * jitter) for jitter in PROCESS_FACTORS)
        (tmp_path / name).write_bytes(b"\n\x03\n\x01z" + timed)
    assert compare(tmp_path / "a", tmp_path / "b")[:2] == (1, {"t": "regression", "z": "missing"})


@pytest.mark.parametrize("row", [b"{},", b"[],", b"0,", b"null,"])
@pytest.mark.parametrize("start", [b'{"benchmarks": [', b'{"format": "lossscale-run", "results": ['])
def test_a_million_empty_rows_are_rejected_in_little_memory(tmp_path, start, row):
    (tmp_path / "rows.json").write_bytes(start + row * 10**6 + b"0]}")
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=r"limit of 400,000 rows|(benchmarks|results)\.0: Input should be"):
            reader.read_run(tmp_path / "rows.json")
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def test_a_million_empty_entries_are_rejected(tmp_path):
    (tmp_path / "entries").write_bytes(b"\n\0" * 10**6)
    with pytest.raises(UsageError, match="limit of 400,000 entries"):
        reader.read_run(tmp_path / "entries")


def test_our_google_benchmark_file_is_judged_by_time(compare, tmp_path):
    google_benchmark.write_run(make_typical_times(1.2), tmp_path / "g.json")
    status, by_case, document = compare(make_typical_times(), tmp_path / "g.json")
    assert (status, document["metric"], by_case[OURS.case_id], by_case[BARE.case_id]) == (
        1,
        "time",
        "regression",
        "unchanged",
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("unit, factor", [("ns", 1), ("ms", 1e-6)])
def test_files_as_users_save_them(compare, tmp_path, encoding, unit, factor):
    base = write_google_benchmark(tmp_path / "a.json", {"größe": 100 * PROCESS_FACTORS, "b": 100 * PROCESS_FACTORS})
    new = write_google_benchmark(
        tmp_path / "new run.json",
        {"gro\u0308ße": 120 * PROCESS_FACTORS * factor, "b": 100 * PROCESS_FACTORS * factor},
        unit,
    )
    new.write_bytes(
        json.dumps(json.loads(new.read_text()), indent=1, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    )
    assert compare(base, new)[:2] == (1, {"größe": "regression", "b": "unchanged"})


def test_aggregates_are_no_samples_and_errors_are_failures(compare, tmp_path):
    base, new = (
        write_google_benchmark(tmp_path / "a.json", {"a": PROCESS_FACTORS, "b": PROCESS_FACTORS}),
        tmp_path / "b.json",
    )
    rows = json.loads(base.read_text())["benchmarks"][:5]
    rows += [
        {"name": "a_stddev", "run_type": "aggregate", "real_time": 0},
        {"name": "b", "error_occurred": True, "real_time": 0},
    ]
    new.write_text(json.dumps({"benchmarks": rows}))
    assert compare(base, new)[:2] == (1, {"a": "unchanged", "b": "failed"})


BAD_FILES = {
    "empty": b" \n",
    "cut off": b'{"benchmarks": [{"name": "a", "real_',
    "not JSON": b"\x89PNG\r\n",
    "Save it as UTF-8": b'{"benchmarks": [{"name": "caf\xe9", "real_time": 1}]}',
    "not a lossscale run": b"[1, 2]",
    "no real_time": b'{"benchmarks": [{"name": "pytest-benchmark", "stats": {}}]}',
    "benchmarks.0.name": b'{"benchmarks": [{"runs": []}]}',
    "no benchmarks": b'{"benchmarks": []}',
    "no duration": b'{"benchmarks": [{"name": "a", "real_time": NaN}]}',
    "time_unit": b'{"benchmarks": [{"name": "a", "real_time": 1, "time_unit": "h"}]}',
    "only aggregates": b'{"benchmarks": [{"name": "a_mean", "real_time": 1, "run_type": "aggregate"}]}',
    "Upgrade lossscale": b'{"format": "lossscale-run", "version": 2}',
    "differs from its axes": make_typical_times()
    .model_dump_json()
    .replace('"mode":"tf_function"', '"mode":"eager"', 1)
    .encode(),
    "deeper than the limit": b"[" * 40 + b"]" * 40,
    "limit of 32 levels": b"[" * 200_000,
    "limit of 64 MiB": None,
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_file_is_named_with_its_cause(cause, tmp_path, capsys):
    path = tmp_path / "bad.json"
    path.write_bytes(BAD_FILES[cause] or b" " * (64 * 2**20 + 1))
    assert run_cli("compare", save_run_to(make_typical_times(), tmp_path / "good"), path) == 2
    message = capsys.readouterr().err
    assert str(path) in message
    assert cause in message.replace(str(path), "")


@pytest.mark.filterwarnings("error::DeprecationWarning:lossscale_bench.*")
def test_names_stay_text(tmp_path, capsys):
    name = "=cmd|<script>x</script>[bold]*$\\frac$`\x1b[2J/../../up"
    path = write_google_benchmark(tmp_path / "a.json", {name: PROCESS_FACTORS})
    assert run_cli("compare", path, path, "--format=markdown", f"--out={tmp_path / 'c'}") == 0
    row = capsys.readouterr().out.splitlines()[-1]
    assert (row.count("|"), set(row) & set("<*`\\\x1b")) == (4, set())
    assert run_cli("report", path, f"--out={tmp_path / 'r'}") == 0
    assert name.replace("\x1b", " ") in capsys.readouterr().out
    assert (tmp_path / "r/summary.csv").read_text().splitlines()[1].startswith("'=cmd")
    for out in "cr":
        html = (tmp_path / out / "report.html").read_text()
        assert ("<script>" in html, "&lt;script&gt;" in html) == (False, True)


def test_caches_identify_the_hardware_and_the_clock_does_not(compare, tmp_path):
    def write_file(name, mhz, cache_bytes):
        caches = [{"type": "Unified", "level": 3, "size": cache_bytes, "num_sharing": 2}]
        return write_rows(tmp_path / name, [], mhz_per_cpu=mhz, caches=caches)

    base = write_file("a.json", 2445, 2**25)
    assert compare(base, write_file("b.json", 3547, 2**25))[2]["warnings"] == []
    (warning,) = compare(base, write_file("b.json", 2445, 2**20))[2]["warnings"]
    assert "L3 32768 KiB against L3 1024 KiB" in warning


@pytest.mark.parametrize("name", ["b/process_time", "b/8/process_time/threads:4", "b/process_time/real_time"])
@pytest.mark.parametrize("field", ["cpu_time", "real_time"])
def test_both_times_of_a_process_time_benchmark_are_judged(compare, tmp_path, name, field):
    rows = [{"name": name, "real_time": time, "cpu_time": time} for time in PROCESS_FACTORS]
    slower = [row | {field: 4 * row[field]} for row in rows]
    status, _, document = compare(write_rows(tmp_path / "a.json", rows), write_rows(tmp_path / "b.json", slower))
    assert (status, document["counts"]["regression"], document["cases"][0]["ratio"]) == (1, 1, pytest.approx(4))


def test_a_release_build_against_a_debug_build_is_named(compare, tmp_path):
    base, new = (write_rows(tmp_path / f"{name}.json", [], library_build_type=name) for name in ("debug", "release"))
    for path in (base, tmp_path):
        assert "library_build_type is debug in debug and release in release" in compare(path, new)[2]["warnings"][-1]


def test_a_failed_case_has_no_time_in_our_export_and_still_fails(compare, tmp_path):
    new = make_run({BARE: PROCESS_FACTORS, OURS: "out of memory"})
    google_benchmark.write_run(new, tmp_path / "g.json")
    rows = json.loads((tmp_path / "g.json").read_text())["benchmarks"]
    assert [row["name"] for row in rows] == [BARE.case_id] * 5
    status, by_case, document = compare(make_run({BARE: PROCESS_FACTORS, OURS: PROCESS_FACTORS}), tmp_path / "g.json")
    assert (status, by_case[OURS.case_id], document["cases"][0]["note"]) == (1, "failed", "out of memory")


def test_two_directories_of_repetitions_are_two_runs(compare, tmp_path):
    for side, factor in (("a", 1), ("b", 2)):
        for index, time in enumerate(PROCESS_FACTORS):
            context = {"date": f"2026-01-01T10:0{index}:00"}
            write_google_benchmark(tmp_path / side / f"{index}.json", {"x": [factor * time]}, context=context)
        (tmp_path / side / "README").write_text("Five repetitions.")
    status, _, document = compare(tmp_path / "a", tmp_path / "b")
    assert (status, document["cases"][0]["samples"]) == (1, 5)
    (tmp_path / "b/0.json").write_text("")
    assert run_cli("compare", tmp_path / "a", tmp_path / "b") == 2
