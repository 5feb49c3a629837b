"""Pictures of predictions. Each function returns a matplotlib Figure and opens no window."""

from latpred.errors import LatpredError

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise LatpredError("Plots need matplotlib. Run: pip install 'latpred[plot]'") from error

from latpred.plotting.canvas import save
from latpred.plotting.evaluation import plot_evaluation
from latpred.plotting.frontier import plot_plan
from latpred.plotting.models import plot_models
from latpred.plotting.roofline import plot_roofline
from latpred.plotting.steps import plot_step
from latpred.plotting.sweep import plot_sweep
from latpred.plotting.training import plot_training

__all__ = [
    "plot_evaluation",
    "plot_models",
    "plot_plan",
    "plot_roofline",
    "plot_step",
    "plot_sweep",
    "plot_training",
    "save",
]
