"""CSV files as spreadsheets export them: any delimiter, title rows and empty rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, compress, islice
from pathlib import Path

from nearfar.core.errors import InputError
from nearfar.formats.text import read_lines

_DELIMITER = re.compile(r"[,;\t|]")
_SNIFFED_LINE_COUNT = 100


def read_columns(file: Path, columns: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield the location and the fields in `columns` of each row below the header.

    Column names are in lower case, with `_` for a space.
    """
    rows = read_table(file, columns)
    headers = ([_normalize_column_name(field) for field in fields] for _, fields in rows)
    header = next((names for names in headers if set(columns) <= set(names)), None)
    if header is None:
        raise InputError(f"{file} must have the columns {', '.join(columns)}")
    indices = [header.index(name) for name in columns]
    max_index = max(indices)
    for location, fields in rows:
        if len(fields) <= max_index or any(fields[len(header) :]):
            raise InputError(f"{location}: {len(fields)} fields, and the header has {len(header)}")
        yield location, [fields[index] for index in indices]


def read_table(file: Path, columns: Sequence[str] = ()) -> Iterator[tuple[str, list[str]]]:
    """Yield the location and the fields of each non-empty row.

    The delimiter is the one that comes first in most leading lines, or in those with `columns`.
    """
    lines = read_lines(file)
    head = list(islice(lines, _SNIFFED_LINE_COUNT))
    names = (set(map(_normalize_column_name, _DELIMITER.split(line))) for line in head)
    headers = list(compress(head, map(set(columns).issubset, names)))
    counts = Counter(match[0] for line in headers or head if (match := _DELIMITER.search(line)))
    delimiter = max(counts, key=counts.__getitem__, default=",")
    reader = csv.reader(chain(head, lines), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(fields := [field.strip() for field in row]):
                yield f"{file}, line {reader.line_num}", fields
    except csv.Error as error:
        raise InputError(f"{file}, line {reader.line_num}: {error}") from None


def _normalize_column_name(name: str) -> str:
    return "_".join(name.replace('"', "").lower().split())
