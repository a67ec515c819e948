"""Pairwise depth annotations: their relation names and their CSV file."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nearfar.core.annotations import Annotations, Dataset
from nearfar.core.errors import InputError
from nearfar.core.relations import Relation
from nearfar.formats.datasets.pair_consistency import Pair, add_consistent_pairs
from nearfar.formats.file_discovery import get_source
from nearfar.formats.image_index import ImageIndex, have_compatible_directories, normalize_stem
from nearfar.formats.tables import read_columns

_COLUMNS = ("image", "subject", "object", "relation")
_RELATIONS = {
    **dict.fromkeys(("infrontof", "infront", "front", "nearer", "closer"), Relation.in_front_of),
    **dict.fromkeys(("behind", "farther", "further"), Relation.behind),
    **dict.fromkeys(("samedepth", "same", "level"), Relation.same_depth),
}
_MAX_PADDED_DIGITS = 12
_MAX_IDS_IN_MESSAGE = 20

logger = logging.getLogger("nearfar")


def parse_relation(name: str) -> Relation | None:
    """Return the depth relation that `name` denotes, or None.

    >>> parse_relation("In front of").name, parse_relation("beside")
    ('in_front_of', None)
    """
    return _RELATIONS.get(re.sub(r"[\s_-]|than$", "", name.casefold()))


def find_pairs_file(dataset_path: Path) -> Path | None:
    """Return NAME.pairs.csv, or else pairs.csv, from the dataset's directory, if it exists."""
    directory = dataset_path if dataset_path.is_dir() else dataset_path.parent
    files = {file.name.casefold(): file for file in directory.glob("*.[cC][sS][vV]")}
    name = "data" if (dataset_path / "data.yaml").is_file() else dataset_path.stem
    return files.get(f"{name}.pairs.csv".casefold()) or files.get("pairs.csv")


def add_csv_pairs(
    dataset: Dataset,
    all_splits: Dataset,
    file: Path,
    get_ids: Callable[[Annotations], Sequence[str]],
) -> Dataset:
    """Return `dataset`, a split of `all_splits`, with the pairs of `file`.

    `get_ids` returns the ids by which the file refers to an image's objects.
    """
    sources = dict.fromkeys(map(get_source, [*dataset.images, *all_splits.images]))
    index = ImageIndex(sources, get_key=normalize_stem)
    rows: dict[str, list[tuple[str, list[str]]]] = {
        source: [] for source in map(get_source, dataset.images)
    }
    unmatched = []
    for location, (name, *fields) in read_columns(file, _COLUMNS):
        source = _find_source(name, index, location)
        # The images of another COCO file are unknown, so only a row's directory can exclude them.
        if source in rows and (
            dataset.format != "coco" or have_compatible_directories(name, source)
        ):
            rows[source].append((location, fields))
        else:
            unmatched.append(f"{name!r} ({location})")
    if unmatched:
        count, example = len(unmatched), unmatched[0]
        logger.warning(f"note: {count:,} pairs are of images outside this split, such as {example}")

    def add_pairs(sample: Annotations) -> Annotations:
        if not (sample_rows := rows[get_source(sample)]):
            # An empty array, unlike None, has the image's false positives scored.
            empty = np.zeros((0, 3), dtype=np.int64)
            return sample if sample.pairs is not None else replace(sample, pairs=empty)
        ids = get_ids(sample)
        indices = {object_id: index for index, object_id in enumerate(ids)}
        pairs = [_parse_pair(fields, indices, location) for location, fields in sample_rows]
        return add_consistent_pairs(sample, pairs, ids, f"{file}, {sample.scene.source}")

    if not any(rows.values()):
        return dataset
    return replace(dataset, images=[add_pairs(sample) for sample in dataset.images])


def _find_source(name: str, index: ImageIndex[str], location: str) -> str | None:
    if name.isdecimal():  # Spreadsheets strip leading zeros.
        padded = (name.zfill(digits) for digits in range(len(name), _MAX_PADDED_DIGITS + 1))
        name = next((key for key in padded if key in index), name)
    if not (matches := index.find_matches(name)):
        return None
    is_unique = len(index[normalize_stem(name)]) == 1
    if len(matches) > 1 or not (is_unique or have_compatible_directories(name, matches[0])):
        raise InputError(f"{location}: several images are named {name!r}: include its directory")
    return matches[0]


def _parse_pair(fields: Sequence[str], indices: Mapping[str, int], location: str) -> Pair:
    subject, other = (re.sub(r"^(\d+)[.,]0+$", r"\1", field) for field in fields[:2])
    for object_id in (subject, other):
        if object_id not in indices:
            ids = ", ".join(list(indices)[:_MAX_IDS_IN_MESSAGE]) or "none"
            raise InputError(f"{location}: the image has no object {object_id!r}; it has {ids}")
    if subject == other:
        raise InputError(f"{location}: object {subject} is paired with itself")
    if (relation := parse_relation(fields[2])) is None:
        raise InputError(f"{location}: {fields[2]!r} is not in_front_of, behind or same_depth")
    return indices[subject], indices[other], relation
