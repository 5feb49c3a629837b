import pytest

from latpred import LatpredError
from latpred.core import paths


def write_folder(folder, text, **options):
    with paths.atomic_write(folder, **options) as scratch:
        scratch.mkdir()
        (scratch / "a.txt").write_text(text)


def contents(root):
    return {
        path.relative_to(root).as_posix(): path.read_text() if path.is_file() else None
        for path in root.rglob("*")
    }


def test_a_folder_with_files_is_replaced_only_on_request(tmp_path):
    (folder := tmp_path / "out").mkdir()
    write_folder(folder, "first")
    with pytest.raises(LatpredError, match="Cannot write"):
        write_folder(folder, "second")
    assert contents(tmp_path) == {"out": None, "out/a.txt": "first"}
    write_folder(folder, "third", overwrite_folder=True)
    assert contents(tmp_path) == {"out": None, "out/a.txt": "third"}


def test_an_interrupted_write_leaves_the_file_as_it_was(tmp_path):
    (file := tmp_path / "a.txt").write_text("first")
    with pytest.raises(KeyboardInterrupt), paths.atomic_write(file) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"a.txt": "first"}
