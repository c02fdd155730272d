"""How good scores and decisions are: confusion counts, exact curves and the ROC convex hull."""

from stream_pv.evaluation.confusion import Confusion
from stream_pv.evaluation.curves import Curve, auc, average_precision, worse_than_chance
from stream_pv.evaluation.hull import Hull, Mix, Vertex

__all__ = [
    "Confusion",
    "Curve",
    "Hull",
    "Mix",
    "Vertex",
    "auc",
    "average_precision",
    "worse_than_chance",
]
