"""What the errors seen teach: how far to move the level, and whether to follow the shift."""

import math
from dataclasses import dataclass

import numpy as np

from stream_pv.calibration.decisions import Floats
from stream_pv.calibration.windows import weighted_quantiles

_GAIN = 0.4
# The level stays between about twice the target and a twentieth of it.
_LOOSEST, _TIGHTEST = -0.7, 3.0

# Trust is counted in shares of the quantile loss. It is earned slowly, and lost at once.
_MOST_TRUST = 0.05
_MOST_EARNED = 0.01
_PRESUMPTION = 0.012


@dataclass(slots=True)
class Steering:
    """Two bounded running sums.

    Attributes
    ----------
    tightening
        The log-odds by which the level lies below the target.
    trust
        The evidence that taking the shift out of scores steadies their tail.
    """

    tightening: float = 0.0
    trust: float = 0.0

    def level(self, target: float) -> float:
        if not self.tightening:
            return target
        return target / (target + (1 - target) * math.exp(self.tightening))

    def integrate(self, excess: float, target: float, age: float) -> None:
        """Answer an `excess` of errors, made by the level of `age` refreshes ago on average.

        The gain falls with that age, so the loop is stable however late labels are.
        """
        change = _GAIN * excess / (target * (1 - target)) / (2 + age)
        self.tightening = min(max(self.tightening + change, _LOOSEST), _TIGHTEST)

    def presume_trust(self) -> None:
        self.trust = self.trust or _MOST_EARNED

    def distrust(self) -> None:
        self.trust = -_MOST_TRUST

    def weigh(
        self, raw: Floats, centred: Floats, weights: Floats, target: float, presume: bool
    ) -> None:
        """Compare how well one threshold marks the top `target` share, with and without shifts.

        Where they do equally well, trust drifts up if `presume`, and down otherwise.
        """
        # Far outliers in a heavy tail would drown what happens at the threshold.
        near, far = weighted_quantiles(raw, weights, [1 - target, 1 - target / 4])
        cap = 10 * (far - near) or math.inf
        excesses = raw - near, centred - weighted_quantiles(centred, weights, 1 - target)
        before, after = (_quantile_loss(e.clip(max=cap), weights, target) for e in excesses)
        if before <= 0:
            return
        gain = min(1 - after / before + (_PRESUMPTION if presume else -_PRESUMPTION), _MOST_EARNED)
        self.trust = min(max(self.trust + gain, -_MOST_TRUST), _MOST_TRUST)


def _quantile_loss(excess: Floats, weights: Floats, target: float) -> float:
    return float(np.average(excess * ((excess > 0) - target), weights=weights))
