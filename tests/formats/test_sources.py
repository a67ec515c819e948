import threading
from itertools import count
from pathlib import Path

import pytest

from nearfar import InputError
from nearfar.formats.media.sources import expand_sources, prefetch_map

MEDIA_FILES = ["p/a.HEIC", "p/clip.MOV", "p/f2.JPG", "p/f10.jpg", "p/sub/f2.jpg"]
IGNORED_FILES = ["p/._f2.JPG", "p/Thumbs.db", "p/f2.txt", "p/.cache/a.jpg", "p/@eaDir/f2.jpg"]


@pytest.fixture(autouse=True)
def media_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [
        *MEDIA_FILES,
        *IGNORED_FILES,
        "p/out/f2.nearfar.jpg",
        "trip [2024]/a.jpg",
        "none/a.txt",
    ]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def expand_to_strings(*sources):
    return [str(source) for source in expand_sources(sources)]


def test_expand_sorts_naturally_and_skips_system_files():
    assert expand_to_strings("p") == MEDIA_FILES


def test_expand_matches_glob_patterns():
    assert expand_to_strings("p/f*") == ["p/f2.JPG", "p/f10.jpg"]
    assert expand_to_strings("p/**/f2*.jpg") == ["p/sub/f2.jpg"]
    assert expand_to_strings("p/**") == expand_to_strings("p/*") == MEDIA_FILES


def test_expand_accepts_explicit_path_with_any_name():
    assert expand_to_strings("p/f2.txt", "p/.cache") == ["p/f2.txt", "p/.cache/a.jpg"]
    assert (
        expand_to_strings("trip [2024]")
        == expand_to_strings("trip [2024]/a.jpg")
        == ["trip [2024]/a.jpg"]
    )


def test_expand_deduplicates_files_and_link_cycles():
    Path("p/sub/up").symlink_to("..")
    assert expand_to_strings("p", "./p/f10.jpg", Path("p/sub/f2.jpg").absolute()) == MEDIA_FILES


def test_expand_yields_error_per_empty_source():
    assert expand_to_strings("gone.jpg", "none", "*.png", "", "p/sub") == [
        "gone.jpg: no such file or directory",
        "none: no images or videos here",
        "*.png: no images or videos match",
        ": no such file or directory",
        "p/sub/f2.jpg",
    ]


def test_prefetch_keeps_order_and_yields_input_errors():
    failure = InputError("two")

    def process_item(number):
        if number == 2:
            raise failure
        return number * 10

    assert list(prefetch_map(process_item, range(5))) == [0, 10, failure, 30, 40]
    with pytest.raises(ZeroDivisionError):
        list(prefetch_map(lambda number: 1 / number, [1, 0]))


def test_prefetch_drains_pending_items_before_source_error():
    def generate_truncated():
        yield from range(7)
        raise InputError("truncated")

    results = []
    with pytest.raises(InputError, match="truncated"):
        for result in prefetch_map(str, generate_truncated(), threads=3):
            results.append(result)
    assert results == list("0123456")


def test_prefetch_lookahead_is_bounded():
    numbers, reached = count(), threading.Event()
    results = prefetch_map(lambda number: number == 2 and reached.set(), numbers)
    next(results)
    assert reached.wait(10)
    assert next(numbers) == 3
