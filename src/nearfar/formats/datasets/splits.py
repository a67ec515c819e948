"""Selecting a dataset's split by name, and reading the file that lists its images."""

from collections.abc import Collection
from pathlib import Path

from nearfar.core.errors import InputError, UsageError, suggest_name
from nearfar.formats.file_discovery import EVERY_SPLIT
from nearfar.formats.image_index import get_stem
from nearfar.formats.text import read_lines

_VALIDATION_NAMES = ("val", "valid", "validation")
SPLIT_NAMES = ("train", *_VALIDATION_NAMES, "test")


def select_split(split: str | None, available: Collection[str], dataset_path: Path) -> str | None:
    """Return the name of the split to read, or None for the entire dataset."""
    if not available and split in (None, "train"):
        return None
    if split == EVERY_SPLIT and split not in available:
        return None
    validation = next((name for name in _VALIDATION_NAMES if name in available), None)
    if split is None or (split == "val" and validation):
        return validation
    if split not in available:
        raise UsageError(f"{dataset_path} has no split {split!r}{suggest_name(split, available)}")
    return split


def read_split(file: Path, stems: Collection[str], label_directory: Path, suffix: str) -> list[str]:
    """Return the stems that `file` lists. Each must be in `stems`, those of the label files.

    A name may contain spaces, or be followed by further columns.
    """
    names: dict[str, None] = {}
    for line_number, line in enumerate(map(str.strip, read_lines(file)), 1):
        if line and not line.startswith("#"):
            first_column = line.replace(",", " ").replace(";", " ").split()[:1]
            name = next(
                (name for name in map(get_stem, (line, *first_column)) if name in stems), None
            )
            if name is None:
                location = f"{file}, line {line_number}"
                raise InputError(f"{location}: {label_directory} has no {get_stem(line)}{suffix}")
            names[name] = None
    return list(names)
