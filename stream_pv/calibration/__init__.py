"""The statistics: windows of labelled scores, p-values, and the decisions they support."""

from stream_pv.calibration.calibrator import Calibrator
from stream_pv.calibration.decisions import RECEIPT, STATES, VERDICTS, Decision, Decisions
from stream_pv.calibration.rule import METHODS
from stream_pv.calibration.status import Status

__all__ = [
    "METHODS",
    "RECEIPT",
    "STATES",
    "VERDICTS",
    "Calibrator",
    "Decision",
    "Decisions",
    "Status",
]
