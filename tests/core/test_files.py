import pytest

from nearfar import UsageError
from nearfar.core.files import atomic_path, reject_overwrite, write_atomic


def test_atomic_keeps_only_old_file_when_interrupted(tmp_path):
    path = tmp_path / "new" / "a.json"
    write_atomic(path, b"old")
    with pytest.raises(KeyboardInterrupt), atomic_path(path) as temporary_path:
        assert temporary_path.suffix == ".json"
        temporary_path.write_bytes(b"half")
        raise KeyboardInterrupt
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]
    write_atomic(path, b"new")
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"new"]


def test_reject_overwrite_detects_links_to_input(tmp_path):
    source, other = tmp_path / "a.jpg", tmp_path / "b.jpg"
    source.touch(), other.touch()
    (tmp_path / "soft.jpg").symlink_to(source)
    (tmp_path / "hard.jpg").hardlink_to(source)
    reject_overwrite(other, [source, tmp_path / "missing.jpg"])
    for name in ("a.jpg", "soft.jpg", "hard.jpg", f"../{tmp_path.name}/a.jpg"):
        with pytest.raises(UsageError, match="is an input"):
            reject_overwrite(tmp_path / name, [other, source])


def test_write_atomic_accepts_longest_file_name(tmp_path):
    path = tmp_path / f"{'n' * 250}.json"
    write_atomic(path, b"complete")
    assert path.read_bytes() == b"complete"


def test_write_atomic_error_names_output_path(tmp_path):
    (tmp_path / "existing").mkdir()
    with pytest.raises(IsADirectoryError) as exc_info:
        write_atomic(tmp_path / "existing", b"")
    assert str(tmp_path / "existing") in str(exc_info.value) and "partial" not in str(
        exc_info.value
    )
