"""Everything that exists only for speed. Other code imports these four names and nothing else.

`CompiledEvaluator`  an `Evaluator` that runs as machine code
`sum_trees`          `Forest.predict`, likewise
`Shortcuts`          answers a single call with all but the shape's own work done in advance
`encoded_setting`    reads an environment variable quickly

None of them changes an answer: tests/predicting/fast compares each with its plain counterpart.
"""

from latpred.predicting.fast.compiled import CompiledEvaluator, sum_trees
from latpred.predicting.fast.environment import encoded_setting
from latpred.predicting.fast.shortcuts import Shortcuts

__all__ = ["CompiledEvaluator", "Shortcuts", "encoded_setting", "sum_trees"]
