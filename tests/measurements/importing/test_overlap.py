"""Imports that share rows store each of them once."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from latpred.cli.importing import import_files
from latpred.measurements.importing import ledger
from latpred.measurements.store import store

A, B = (str(Path(__file__).parent / "inputs" / f"overlap-{x}.csv") for x in "ab")  # made up


def test_two_imports_at_the_same_moment_neither_lose_nor_double_a_row(monkeypatch):
    together, commit = threading.Barrier(2), ledger.commit

    def late_commit(*args):
        # Long enough for the other import to look at the store, were it let in.
        time.sleep(0.3)
        commit(*args)

    def run(file):
        together.wait()
        import_files([file], as_json=True)

    monkeypatch.setattr(ledger, "commit", late_commit)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, [A, B]))
    assert sorted(store.load()["M"]) == [16, 32]


def test_two_files_of_one_import_share_their_rows_too(cli):
    assert cli("import", A, B, A)[0] == 0
    assert sorted(store.load()["M"]) == [16, 32]


def test_a_repeat_comes_back_after_the_import_of_its_first_copy_is_undone(cli, tmp_path):
    header, row = Path(A).read_text().splitlines()
    (twice := tmp_path / "twice.csv").write_text("\n".join([header, row, row]))
    for words in ([A], [twice], ["--undo", A], [twice]):
        assert cli("import", *words)[0] == 0
    assert len(store.load()) == 2
