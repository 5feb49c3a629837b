import pytest

import latpred
from latpred.predicting.predictor import selector_of


@pytest.fixture
def run(cli):
    def run(*words):
        code, out, err = cli(*words)
        assert code == 0, err
        return out

    return run


@pytest.fixture(scope="module")
def selector():
    return selector_of(latpred.load(use_measurements=False))
