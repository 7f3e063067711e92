"""The manual's snippets, and the digits example."""

import re
import runpy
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
    rows = sample()
    path = tmp_path / "own.csv"
    path.write_text("\r\n".join(["My digits", *rows]).replace(",", ",0;"), encoding="utf-16")
    assert digits("--platform", "cpu", path).stdout.startswith("20 digits on cpu:0")
    path.write_text("\n".join([*rows, "1,2,3"]))
    assert "line 21: expected 64 pixel counts and a label, found 3 fields" in digits(path).stderr


def read_digits(tmp_path, lines):
    path = tmp_path / "own.csv"
    path.write_text("\n".join(lines))
    return runpy.run_path(ROOT / "examples/digits/data.py")["read"](path).tolist()


def sample():
    return (ROOT / "examples/digits/digits.csv").read_text().splitlines()[:20]


def label_first():
    return [f"{row[-1]},{row[:-2]}" for row in sample()]


def scaled(row):
    *pixels, label = row.split(",")
    return ",".join([*(str(int(it) / 16) for it in pixels), label])


def test_other_spellings_give_the_same_digits(tmp_path):
    indexed = [f"{index},{row}" for index, row in enumerate(sample())]
    for lines in [
        ["Label" + ",pixel 1" * 64, *label_first()],
        ["# label" + ",p" * 64, *label_first()],
        [line.replace(",", " ") for line in ["# label" + ",p" * 64, *label_first()]],
        ['"px 0, 0",' * 64 + "label", *sample()],
        ["," + "p," * 64 + "target", *indexed],
        ["," + ",".join(map(str, range(65))), *indexed],
        [f'"{row}"' for row in sample()],
        [row.replace(",", ".0, ") + "," for row in sample()],
        ["p," * 64 + "number", *sample()],
        [row.replace(",", " ", 63) for row in sample()],
        ["," + row for row in sample()],
        [row + "," * 70 for row in sample()],
        ["," + row for row in ["label" + ",p" * 64, *label_first(), ",,"]],
        ["label" + ",p" * 64, "none" + ",dots" * 64, *label_first()],
        map(scaled, sample()),
    ]:
        assert read_digits(tmp_path, lines) == read_digits(tmp_path, sample())


def test_digits_reads_a_file_that_has_only_zeros_for_labels(tmp_path):
    lines = [row[:-1] + "0" for row in sample()]
    assert [row[-1] for row in read_digits(tmp_path, lines)] == [0] * len(lines)


def test_a_file_that_digits_cannot_use_gets_its_cause_named(tmp_path):
    first, *rest = sample()
    for lines, cause in [
        (["y,class" + ",p" * 63, *label_first()], "line 1: the header must call"),
        (["kind" + ",p" * 64, *label_first()], "nearly always 0"),
        (label_first(), "nearly always 0"),
        ([first.replace("13", "NA", 1), *rest], "line 1: field 4 is 'NA'"),
        ([first.replace("13", "", 1), *rest], "line 1: expected .* found 64 fields"),
        ([first.replace("13", "255", 1), *rest], "field 4 is '255', not a pixel count"),
        ([*rest, first[:-1] + "12"], "line 20: the label '12' is not 0 to 9.*header"),
        (["x" * 200_000], "line 1: field larger"),
    ]:
        with pytest.raises(ValueError, match=cause):
            read_digits(tmp_path, lines)
