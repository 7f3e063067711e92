"""Reads digits from a CSV file, with the encodings, separators and headings that people save."""

import csv
import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

PIXELS = 64
CLASSES = 10
MAX_BYTES = 256 << 20
# What a header may call the column of labels, in any letter case.
LABEL_NAMES = {"label", "labels", "target", "class", "digit", "y"}
ADVICE = "if it is not in the last column, add a header that calls its column `label`"


@dataclass
class Layout:
    """What a header says of the columns."""

    # Whether a column of row numbers comes first, as pandas saves it.
    has_index: bool = False
    # The label's place among the other columns, if the header names it.
    label: int | None = None


def read(path: Path) -> NDArray[np.float32]:
    """Returns the rows of a CSV file, each of which has 64 pixel counts and then a label."""
    with path.open("rb") as file:
        if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise ValueError("it is larger than the limit of 256 MiB")
    text = data.decode(json.detect_encoding(data), errors="replace")
    rows: list[list[float]] = []
    layout = Layout()
    for line_number, line in enumerate(text.splitlines(), 1):
        try:
            # The unnamed first column may be empty, in a sheet that starts in its second.
            lacks_index = layout.has_index and re.match(r"[;\t|,].*\w", line)
            fields = fields_of("0" + line if lacks_index else line)
            if not rows and len(names := names_of(line)) > PIXELS and is_heading(names):
                # A row of units may follow the header.
                if layout.label is None:
                    layout = layout_of(names) or layout
            elif fields and (rows or not is_heading(fields)):
                rows.append(digit(fields, layout))
        except (ValueError, csv.Error) as error:
            raise ValueError(f"line {line_number}: {error}") from None
    if len(rows) < 5:
        raise ValueError(f"it has {len(rows)} rows of digits; at least 5 are needed")
    digits = np.array(rows, "f4")
    # The first pixel of a digit is always blank, and the last nearly always.
    seems_label_first = digits[:, 0].any() and np.mean(digits[:, -1] == 0) > 0.8
    if layout.label is None and seems_label_first:
        raise ValueError(f"the label is nearly always 0, like a corner's pixel; {ADVICE}")
    if digits[:, :PIXELS].max() <= 1:
        digits[:, :PIXELS] *= 16
    return digits


def fields_of(line: str) -> list[str]:
    """The fields of a row of numbers, which any mix of separators may part."""
    # In a line that has another separator, a comma is a decimal mark.
    numbers = line.replace(",", ".") if re.search("[;\t|]", line) else line
    return re.findall(r'[^;|,"\s]+', numbers)


def names_of(line: str) -> list[str]:
    """The fields of a header, which may be empty, or hold spaces and quoted separators."""
    # A spreadsheet that saw only one column has put the whole line in quotes.
    line = re.sub(r'^"([^"]*)"$', r"\1", line)
    separator = next((it for it in ";\t|," if it in line.strip()), " ")
    line = line.lstrip(" ").rstrip(separator + " ")
    reader = csv.reader([line], delimiter=separator, skipinitialspace=True)
    return [name.strip() for name in next(reader)]


def number(field: str) -> float | None:
    try:
        return float(field.replace(",", "."))
    except ValueError:
        return None


def is_heading(fields: list[str]) -> bool:
    """Whether at least half of a row is not numbers, or it numbers the columns.

    A data row with a typo is neither, so it is reported and not skipped.
    """
    numbers = [it for it in map(number, fields) if it is not None]
    counts_up = len(numbers) >= PIXELS and bool((np.diff(numbers) == 1).all())
    return 2 * len(numbers) <= len(fields) or counts_up


def layout_of(heading: list[str]) -> Layout | None:
    """The layout that `heading` gives, or None if it is a title and no header."""
    has_index = heading[:1] == [""]
    # NumPy saves its header as a comment.
    names = [name for it in heading if (name := it.lstrip("# ").lower())]
    if len(names) != PIXELS + 1:
        return None
    columns = [column for column, name in enumerate(names) if name in LABEL_NAMES]
    if len(columns) > 1:
        raise ValueError("the header must call only one column `label`")
    return Layout(has_index, columns[0] if columns else None)


def digit(fields: list[str], layout: Layout) -> list[float]:
    columns = list(enumerate(fields, 1))[layout.has_index :]
    if len(columns) != PIXELS + 1:
        raise ValueError(f"expected 64 pixel counts and a label, found {len(columns)} fields")
    _, label_field = columns.pop(PIXELS if layout.label is None else layout.label)
    pixels = []
    for column, field in columns:
        if (pixel := number(field)) is None or not 0 <= pixel <= 16:
            raise ValueError(f"field {column} is {field!r}, not a pixel count from 0 to 16")
        pixels.append(pixel)
    if (label := number(label_field)) is None or label not in range(CLASSES):
        advice = f"; {ADVICE}" if layout.label is None else ""
        raise ValueError(f"the label {label_field!r} is not 0 to 9{advice}")
    return [*pixels, label]
