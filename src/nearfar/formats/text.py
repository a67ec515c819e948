"""Text and JSON files, with errors that name the file and the line."""

import gc
import json
import math
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson

from nearfar.core.errors import InputError

MB = 10**6
MAX_JSON_BYTES = 2000 * MB
MAX_TEXT_BYTES = 250 * MB
_MAX_QUOTED_LENGTH = 100
_EMPTY_CELL = re.compile(r"[^\s,;] ?([,;])( ?\1)+ ?[^\s,;]")
_AMBIGUOUS_COMMA = re.compile(r"\s*[+-]?[1-9]\d{0,2},\d{3}\s*")


def check_file_size(path: Path, max_bytes: int) -> None:
    try:
        size = path.stat().st_size
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if size > max_bytes:
        raise InputError(
            f"{path} has {math.ceil(size / MB):,} MB, "
            f"and the limit for such a file is {max_bytes // MB:,} MB"
        )


def read_bytes(path: Path, max_bytes: int) -> bytes:
    check_file_size(path, max_bytes)
    try:
        return path.read_bytes().removeprefix(BOM_UTF8)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_lines(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> Iterator[str]:
    """Yield the lines of a UTF-8 file, without a BOM and with universal newlines."""
    check_file_size(path, max_bytes)
    try:
        with path.open(encoding="utf-8") as file:  # The utf-8-sig codec is slower to set up.
            if first_line := file.readline().removeprefix("\ufeff"):
                yield first_line
            yield from file
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise build_encoding_error(path) from None


def build_encoding_error(location: object) -> InputError:
    return InputError(f"{location} is not UTF-8 text: save it as UTF-8")


@contextmanager
def disable_gc() -> Iterator[None]:
    """Disable the cyclic garbage collector, which takes half the time to read a large dataset."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read_json(path: Path) -> Any:
    return parse_json(read_bytes(path, MAX_JSON_BYTES), str(path))


@disable_gc()
def parse_json(text: bytes, location: str) -> Any:
    """Parse JSON. Python's NaN and Infinity are accepted, so that validation can name the scene."""
    try:
        try:
            return orjson.loads(text)
        except orjson.JSONDecodeError:
            decoded = text.decode()
            if "NaN" not in decoded and "Infinity" not in decoded:
                raise
            return json.loads(decoded)
    except UnicodeDecodeError:
        raise build_encoding_error(location) from None
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deep" if re.search("recursion|depth", str(error)) else error
        raise InputError(f"{location} is not valid JSON: {cause}") from None


def read_rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield the location and the fields of each row that is neither empty nor a comment.

    Fields are delimited by spaces, tabs or semicolons, or else by commas.
    """
    prefix = f"{path}, line "
    for line_number, line in enumerate(read_lines(path), 1):
        fields = line.replace(";", " ").split()
        if len(fields) == 1 or ", " in line:
            fields = line.replace(",", " ").split()
        if fields and not fields[0].startswith("#"):
            if ("," in line or ";" in line) and _EMPTY_CELL.search(line):
                raise InputError(f"{prefix}{line_number}: a field is empty")
            yield f"{prefix}{line_number}", fields


def parse_numbers(fields: Sequence[Any], location: str) -> list[float]:
    """Parse the fields as finite numbers, with a decimal point or a decimal comma."""
    try:
        values = list(map(float, fields))
        if math.isfinite(sum(values)):
            return values
    except (TypeError, ValueError, OverflowError):
        pass
    return [_parse_number(str(field), location) for field in fields]


def _parse_number(field: str, location: str) -> float:
    if _AMBIGUOUS_COMMA.fullmatch(field):
        raise InputError(
            f"{location}: the comma in {field!r} may separate decimals or thousands: "
            "use a decimal point and no thousands separator"
        )
    try:
        value = float(field.replace(",", "."))
    except ValueError:
        raise InputError(f"{location}: {field[:_MAX_QUOTED_LENGTH]!r} is not a number") from None
    if not math.isfinite(value):
        raise InputError(f"{location}: {field[:_MAX_QUOTED_LENGTH]!r} is not a finite number")
    return value
