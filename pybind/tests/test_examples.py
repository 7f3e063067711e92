"""The manual's snippets, and the digits example."""

import re
import subprocess
import sys

import pytest

from support import ROOT, snippets

pytestmark = pytest.mark.checkout


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "pybind/README.md",
        "docs/python.md",
        pytest.param("docs/libraries.md", marks=pytest.mark.peers),
        pytest.param("docs/python-executables.md", marks=pytest.mark.peers),
    ],
)
def test_the_snippets_run(page, tmp_path):
    subprocess.run([sys.executable, "-c", snippets(page)], cwd=tmp_path, check=True, timeout=60)


def digits(*args):
    command = [sys.executable, ROOT / "examples/digits/digits.py", *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=150)


def test_digits_reaches_95_percent_and_frees_everything(platform):
    printed = digits("--platform", platform).stdout
    assert int(re.search(r"\((\d+) of 360\)", printed)[1]) >= 0.95 * 360
    assert printed.count("loss") == 30
    assert printed.endswith("0 bytes in use, 0 pending\n")
    # As one executable a step, it does the same arithmetic.
    compiled = digits("--platform", platform, "--executable").stdout
    assert compiled.partition("time:")[0] == printed.partition("time:")[0]
    assert compiled.endswith("0 bytes in use, 0 pending\n")


def test_digits_reads_a_spreadsheets_file_and_names_a_bad_line(tmp_path):
    rows = (ROOT / "examples/digits/digits.csv").read_text().splitlines()[:20]
    path = tmp_path / "own.csv"
    path.write_text("\r\n".join(["My digits", *rows]).replace(",", ",0;"), encoding="utf-16")
    assert digits("--platform", "cpu", path).stdout.startswith("20 digits on cpu:0")
    path.write_text("\n".join([*rows, "1,2,3"]))
    assert "line 21 is not" in digits(path).stderr


def test_digits_takes_the_label_from_the_column_that_the_header_names(tmp_path):
    rows = (ROOT / "examples/digits/digits.csv").read_text().splitlines()[:20]
    path = tmp_path / "own.csv"

    def trained_on(lines):
        path.write_text("\n".join(lines))
        ended = digits("--platform", "cpu", path)
        return ended.stdout.partition("time:")[0] + ended.stderr

    label_first = [f"{row[-1]},{row[:-2]}" for row in rows]
    assert trained_on(["Label" + ",pixel 1" * 64, *label_first]) == trained_on(rows)
    assert "line 1: the header must call" in trained_on(["kind" + ",p" * 64, *label_first])
