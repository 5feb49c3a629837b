import pytest

import latpred
from latpred.predicting.predictor import planner_of


@pytest.fixture
def run(cli):
    def run(*words):
        code, out, err = cli(*words)
        assert code == 0, err
        return out

    return run


@pytest.fixture(scope="module")
def planner():
    return planner_of(latpred.load(use_measurements=False))
