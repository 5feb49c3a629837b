"""The one map from calls of torch's operators to our ops, live or in a trace. It needs no torch."""

# Importing a family registers its rules.
from latpred.ops.aten import (  # noqa: F401
    attention,
    convolution,
    copies,
    elementwise,
    images,
    indexing,
    matmul,
    optimizers,
    pairs,
    pooling,
    recurrent,
    reductions,
    rowwise,
)
