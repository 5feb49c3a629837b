"""Threads that ask a new predictor at once set it up once, and a fork meanwhile does no harm."""

import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import latpred
from latpred.measurements import schema
from latpred.measurements.store import store
from latpred.predicting import predictor, selector
from latpred.predicting.calibration import apply
from latpred.predicting.model import model_folder

THREADS = 16


def counted(monkeypatch, module, name):
    """The calls of a function, which is slowed so that every thread arrives while it runs."""
    calls, function = [], getattr(module, name)

    def slowed(*args):
        calls.append(args)
        time.sleep(0.05)
        return function(*args)

    monkeypatch.setattr(module, name, slowed)
    return calls


def test_the_model_is_loaded_and_its_estimator_made_once(monkeypatch):
    loads, estimators = (
        counted(monkeypatch, model_folder, "load"),
        counted(monkeypatch, selector, "make_estimator"),
    )
    monkeypatch.setattr(predictor, "_defaults", {})
    together = threading.Barrier(THREADS)

    def ask(_):
        together.wait()
        return latpred.predict("gemm", gpu="H100", M=64, N=4096, K=4096).gpu_time_ms

    with ThreadPoolExecutor(THREADS) as pool:
        answers = set(pool.map(ask, range(THREADS)))
    assert (len(loads), len(estimators), len(answers)) == (1, 1, 1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_answers_although_a_thread_was_compiling_a_calibration(monkeypatch, cli):
    query = {"op": "gemm", "gpu": "A10", "M": 64, "N": 4096, "K": 4096}
    store.append(schema.check_measurements(pd.DataFrame([query | {"M": 65, "gpu_time_ms": 0.2}])))
    assert cli("calibrate", "--gpu", "A10", "--force")[0] == 0
    compiling, forked, record = (
        threading.Event(),
        threading.Event(),
        apply.Calibration._formula,
    )

    def held_up(*arguments):
        if not compiling.is_set():
            compiling.set()
            forked.wait()
        return record(*arguments)

    def ask():
        assert latpred.predict(**query).support == "calibrated"

    monkeypatch.setattr(apply.Calibration, "_formula", held_up)
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    assert compiling.wait(60)
    child = multiprocessing.get_context("fork").Process(target=ask, daemon=True)
    child.start()
    forked.set()
    thread.join()
    child.join(30)
    exit_code = child.exitcode
    child.kill()
    assert exit_code == 0
