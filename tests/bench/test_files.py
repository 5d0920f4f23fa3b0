"""Atomic writes, with a file size limit in place of a full disk."""

import resource

import pytest

from lossscale_bench import files


def test_failed_write_keeps_the_old_file_and_names_it(tmp_path):
    path = tmp_path / "report.html"
    files.write_text(path, "old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"File too large: .*report\.html"):
            files.write_text(path, "new" * 1000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"report.html": "old"}


def test_symbolic_link_is_followed(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    files.write_text(tmp_path / "link", "é")
    assert (tmp_path / "target").read_bytes() == b"\xc3\xa9"
