"""From a model's Python code to ATen graphs that do all that the code does. It knows no fusion.

A call that no graph serves yet first runs in eager PyTorch, as a `Trial`. What the trial changes
in the model is its `State`, which each graph takes as inputs and gives back as results. The code
is then traced, and the graph must repeat the trial. `Captures` keeps the graphs and picks one.
"""

from primdispatch.torch.capture.captures import Captures
from primdispatch.torch.capture.copies import copied
from primdispatch.torch.capture.graph import Run
from primdispatch.torch.capture.seeds import seeds_kept
from primdispatch.torch.capture.snapshot import MISSING, Snapshot
from primdispatch.torch.capture.state import Uncapturable
from primdispatch.torch.capture.trees import cloned, is_graph_input

__all__ = [
    "MISSING",
    "Captures",
    "Run",
    "Snapshot",
    "Uncapturable",
    "cloned",
    "copied",
    "is_graph_input",
    "seeds_kept",
]
