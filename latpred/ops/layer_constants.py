"""The constants of kernels that no training row shows, such as those of 3-D convolutions.

Each belongs to a kernel model that a layer borrows, and training leaves it at its start until there
are rows of that layer. `benchmarks/layers.py --update-constants` fits the starts that are not
marked as a rule of thumb to timings of single layers, and writes them here.
"""

from __future__ import annotations

from latpred.ops.base import Constant

CONVOLUTION = {
    "volume_input_grad_gain": Constant.near(1.53, "Cost of a 3-D input's gradient, over a 2-D one"),
    "volume_grouped_gain": Constant.near(4.2, "Further cost of groups in 3-D"),
    "volume_direct_gain": Constant.near(0.839, "Cost of under 8 input channels in 3-D, over 2-D"),
    "volume_direct_gddr_gain": Constant.near(2.98, "The same, on a card with GDDR"),
}
DEPTHWISE = {
    "looped_value_clocks": Constant.near(2.9, "Issue cost of an output of an oblong filter"),
    "looped_tap_clocks": Constant.near(0.0886, "And of each of the filter's positions for it"),
    "volume_gain": Constant.near(1.6, "Issue cost in 3-D, over 2-D; a rule of thumb"),
}
INDEXED = {
    "window_clocks": Constant.near(1.79, "Issue cost of an output of a pool"),
    "max_tap_clocks": Constant.near(0.235, "And of each place in a maximum's window"),
    "mean_tap_clocks": Constant.near(0.232, "The same for a mean"),
    "volume_window_clocks": Constant.near(0.663, "Further cost of an output in 3-D"),
    "window_passes": Constant.near(0.977, "A pool's traffic, over the least"),
    "group_latency": Constant.near(2.47, "Clocks for each value of a lone group's norm"),
    "group_clocks": Constant.near(130.0, "Least issue cost of a group; a rule of thumb"),
    "tap_latency": Constant.near(40.0, "Clocks of a lone window's each place; a rule of thumb"),
    "id_latency": Constant.near(400.0, "Clocks of each id of a lone bag; a rule of thumb"),
}
