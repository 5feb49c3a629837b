"""Reverse-mode derivatives of the cost formulas, against finite differences."""

import numpy as np
import pytest

from latpred.fitting.training.kernel_groups import by_kernel_group
from latpred.fitting.training.sample import Sample
from latpred.measurements import schema
from latpred.ops import OPS
from random_queries import random_queries

STEP = 1e-6


@pytest.mark.parametrize("op", ["gemm", "attention", "conv2d", "softmax", "batch_norm", "moe"])
def test_the_gradient_is_the_slope(op):
    queries = random_queries(op, 60, seed=0, gpus=["H100", "L4"])
    [(kernel_group, rows)] = by_kernel_group(
        OPS[op], schema.check_measurements(queries.assign(gpu_time_ms=1.0))
    )
    sample = Sample.of(kernel_group, rows, np.zeros(len(rows)))
    # Starting values that sit on a bound of the formula have no one slope.
    constants = {name: 0.987 * c.start for name, c in kernel_group.cost_model.constants.items()}
    gradient, base = sample.gradient(constants), sample.log_analytic_us(constants)
    for name, value in constants.items():
        moved = sample.log_analytic_us(constants | {name: value * np.exp(STEP)})
        np.testing.assert_allclose(gradient[name], (moved - base) / STEP, atol=1e-4, err_msg=name)
