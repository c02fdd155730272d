"""Deciding with several models at once, on the convex hull of their ROC curves."""

from stream_pv.blending.blend import Blend
from stream_pv.blending.decisions import BlendDecision, BlendDecisions

__all__ = ["Blend", "BlendDecision", "BlendDecisions"]
