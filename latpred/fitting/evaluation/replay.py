"""Replay real rows through calibration: reveal a few of an unseen GPU's, and score on the rest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from latpred.fitting import scoring
from latpred.fitting.calibration import choose_shapes, fit_corrections
from latpred.predicting import query_table
from latpred.predicting.model.model_folder import Model
from latpred.predicting.selector import ModelSelector
from latpred.predicting.user_data import UserData


def replay(
    model: Model, rows: pd.DataFrame, counts: Sequence[int], seed: int
) -> Iterator[tuple[int, pd.DataFrame]]:
    """For each count, the rows that stayed hidden, scored. The choice sees shapes, never times."""
    selector = ModelSelector(model)
    asked = scoring.as_asked(selector, rows)
    candidates = choose_shapes.CandidateShapes.of(selector, asked)
    order = choose_shapes.most_informative(candidates, max(counts), seed)
    # A table may time one shape twice; every copy of a revealed shape goes with it.
    same = np.unique(candidates.coordinates, axis=0, return_inverse=True)[1].ravel()
    for count in counts:
        revealed = order[:count]
        corrections = fit_corrections.kept(fit_corrections.fit(selector, rows.iloc[revealed]))
        hidden = ~np.isin(same, same[revealed])
        answers = query_table.predict_table(
            selector, asked[hidden], user_data=UserData(corrections=corrections)
        )
        yield count, scoring.beside_measurements(answers, rows[hidden])
