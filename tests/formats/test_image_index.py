import numpy as np
import pytest

from nearfar.formats.image_index import ImageIndex, normalize_stem

PATHS = ["set/train/1.jpg", "set/val/1.jpg", "set/val/1.png", "set/val/A.jpg", "set/val/a.jpg"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("C:\\other\\train\\1.png", ["set/train/1.jpg"]),
        ("./VAL/1.png", ["set/val/1.png"]),
        ("1.png", ["set/val/1.png"]),
        ("val/1", ["set/val/1.jpg", "set/val/1.png"]),
        ("test/1.png", PATHS[:3]),
        ("other/A.png", ["set/val/A.jpg"]),
        ("2.jpg", []),
    ],
)
def test_match_ranks_by_directories_then_stem_then_suffix(name, expected):
    assert ImageIndex(PATHS, get_key=normalize_stem).find_matches(name) == expected


def test_match_is_case_sensitive_by_default():
    assert ImageIndex(["Yard.jpg"]).find_matches("yard.jpg") == []
    assert ImageIndex(["Yard.jpg"], get_key=normalize_stem).find_matches("yard.jpg") == ["Yard.jpg"]


def test_match_resolves_each_indexed_path_to_itself():
    parts = np.random.default_rng(0).choice(["a", "A", "b"], (200, 4))
    paths = sorted({"/".join(row) + (".jpg", ".png")[i % 2] for i, row in enumerate(parts)})
    index = ImageIndex(paths, get_key=normalize_stem)
    assert [index.find_matches(path) for path in paths] == [[path] for path in paths]
