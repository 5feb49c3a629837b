"""What a few rows buy on each card: calibrate on draws of real rows, and score on other shapes.

Usage: python benchmarks/calibration.py FOLDER [--validation]

It needs the public sources, and writes the tables of docs/accuracy.md. The models that it trains
without the scored rows are kept in FOLDER. It prints a line for each card and op as it goes.
`--validation` prints the tables of the other cards, which are those to choose settings on.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from accuracy import ROOT
from pages import markdown, replace_section

from latpred.core.catalog import resolve_gpu
from latpred.core.progress import silent
from latpred.fitting import scoring
from latpred.fitting.calibration import choose_shapes, fit_corrections
from latpred.fitting.evaluation import splits
from latpred.fitting.training import holdouts
from latpred.fitting.training.kernel_models import fit_model
from latpred.fitting.training.settings import Settings
from latpred.measurements import schema
from latpred.measurements.sources import corpus
from latpred.predicting import query_table
from latpred.predicting.model import model_folder
from latpred.predicting.selector import ModelSelector
from latpred.predicting.user_data import UserData

OPS = ("gemm", "attention", "moe", "mla", "rms_norm", "silu_mul")
REPORTED = (*splits.FOUR_GPUS, "L4", "T4")
COUNTS = (4, 8, 16, 32, 64)
RANDOM_DRAWS, CHOSEN_DRAWS = 100, 20
MOST_ROWS, FEWEST_ROWS = 2_000, 150  # of one table
HELD_OUT_SHAPES = 4  # one part in so many of the shape families


def tables(rows, validation):
    """For each card and source, the rows of SGLang, or else of its most measured backend."""
    chosen = rows[rows["gpu"].isin(REPORTED) != validation]
    for (gpu, origin), table in chosen.groupby(["gpu", "origin"], observed=True):
        backends = table["backend"].value_counts()
        backend = "sglang" if backends.get("sglang") else backends.idxmax()
        # Vidur's libraries are old, and count only on a card that has no others.
        if origin != "vidur" or chosen.loc[chosen["gpu"] == gpu, "origin"].nunique() == 1:
            yield gpu, origin, table[table["backend"] == backend]


def selector_without(op, rows, held, name, folder):
    path = folder / f"{op}-{name}"
    if not path.exists():
        settings = Settings(own_levels=name == "shapes")
        model_folder.save(fit_model({op: rows[~held]}, settings, jobs=1), path)
    return ModelSelector(model_folder.load(path))


class Table:
    """One card's rows, as points to calibrate on and as queries."""

    def __init__(self, selector, rows):
        self.selector, self.rows = selector, rows
        self.points = fit_corrections.points_of(selector, rows)
        asked = scoring.as_asked(selector, rows)
        self.estimators = list(query_table.by_estimator(selector, schema.check_queries(asked)))
        self.candidates = choose_shapes.CandidateShapes.of(selector, asked)
        # A table may time one shape twice; every copy of a revealed shape goes with it.
        self.shape = np.unique(self.candidates.coordinates, axis=0, return_inverse=True)[1].ravel()
        self.measured_us = rows["gpu_time_ms"].to_numpy() * 1e3
        self.uncalibrated = self.score(None)
        self.errors = self.uncalibrated[0]

    def score(self, corrections):
        """Each row's error in per cent, whether its interval holds it, and that one's width."""
        user_data = UserData(corrections=corrections)
        times_us = np.empty((3, len(self.rows)))
        for estimator, at, shapes in self.estimators:
            modelled = estimator.many(shapes)
            times_us[:, at] = modelled[:3]
            if calibration := user_data.calibration(estimator, self.selector.estimator):
                for _, own, corrected in calibration.apply_many(shapes, modelled):
                    times_us[:, at[own]] = corrected[:3]
        time_us, low_us, high_us = times_us
        inside = (low_us <= self.measured_us) & (self.measured_us <= high_us)
        return 100 * np.abs(time_us / self.measured_us - 1), inside, high_us / low_us

    def draw(self, revealed):
        """What calibrating adds to the mean error of the other shapes, their coverage and width."""
        corrections = fit_corrections.kept(
            fit_corrections.fit_points(self.selector.estimator, [self.points[i] for i in revealed])
        )
        hidden = ~np.isin(self.shape, self.shape[revealed])
        errors, inside, widths = self.score(corrections) if corrections else self.uncalibrated
        added = (errors - self.errors)[hidden].mean()
        return added, 100 * inside[hidden].mean(), np.median(widths[hidden])

    def curve(self, orders):
        """For each count, the error, the coverage and the width, as means over the draws."""
        draws = np.array([[self.draw(order[:count]) for count in COUNTS] for order in orders])
        added, coverage, width = draws.mean(axis=0).T
        return self.errors.mean() + added, coverage, width


class Result(NamedTuple):
    """Of one card's table of one op, in per cent. The arrays have a figure for each count."""

    op: str
    uncalibrated: float
    at_random: np.ndarray
    chosen: np.ndarray
    coverage: np.ndarray
    width: np.ndarray  # high over low


def result_of(op, selector, rows):
    table = Table(selector, rows.sample(min(len(rows), MOST_ROWS), random_state=0))
    count = len(table.rows)
    at_random = [np.random.default_rng(seed).permutation(count) for seed in range(RANDOM_DRAWS)]
    chosen = []
    # The choice is fixed by its candidates, so each draw offers it another half of them.
    for order in at_random[:CHOSEN_DRAWS]:
        half = order[: count // 2]
        offered = choose_shapes.CandidateShapes(*(part[half] for part in table.candidates))
        chosen.append(half[choose_shapes.most_informative(offered, max(COUNTS))])
    (random_errors, *interval), (chosen_errors, *_) = table.curve(at_random), table.curve(chosen)
    return Result(op, table.errors.mean(), random_errors, chosen_errors, *interval)


def cells(results):
    """The means over a card's tables, and the worst of any one of them."""
    _, *figures = zip(*results, strict=True)
    uncalibrated, at_random, chosen, *_ = (np.mean(each, axis=0) for each in figures)
    change, op = max((max(*r.at_random, *r.chosen) - r.uncalibrated, r.op) for r in results)
    coverage, width = min(pair for r in results for pair in zip(r.coverage, r.width, strict=True))
    return [
        f"{uncalibrated:.1f}",
        *(f"{a:.1f} / {b:.1f}" for a, b in zip(at_random, chosen, strict=True)),
        f"{change:+.2f} (`{op}`)" if round(change, 2) > 0 else "0.00",
        f"{coverage:.0f}%",
        f"{width:.2f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--validation", action="store_true")
    args = parser.parse_args()
    gathered = corpus.load_all(silent, OPS).rows
    results = {"unseen": {}, "seen": {}}
    for op in OPS:
        rows = splits.tuned_16bit(gathered.pop(op))
        new_shapes = pd.Series(holdouts.shape_folds(rows, HELD_OUT_SHAPES, 0)[0], rows.index)
        for gpu, origin, table in tables(rows, args.validation):
            spec = resolve_gpu(gpu)
            hold_outs = {
                "unseen": (holdouts.of_family(rows, spec), spec.family, table),
                "seen": (new_shapes, "shapes", table[new_shapes[table.index]]),
            }
            for kind, (held, name, scored) in hold_outs.items():
                if len(scored) >= FEWEST_ROWS:
                    selector = selector_without(op, rows, held, name, args.folder)
                    result = result_of(op, selector, scored)
                    results[kind].setdefault(gpu, []).append(result)
                    print(kind, gpu, op, origin, *cells([result]), sep="  ", flush=True)
    headers = ["Card", "Tables", "None", *COUNTS, "Worst rise", "Least coverage", "Its high / low"]
    for kind, by_card in results.items():
        text = markdown(headers, [[gpu, len(own), *cells(own)] for gpu, own in by_card.items()])
        if args.validation:
            print(text)
        else:
            replace_section(ROOT / "docs" / "accuracy.md", f"calibration {kind}", text)


if __name__ == "__main__":
    main()
