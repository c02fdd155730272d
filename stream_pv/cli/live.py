"""Shows a running engine to the HTTP threads."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from stream_pv.engine.engine import Engine
from stream_pv.engine.status import EngineStatus
from stream_pv.vitals import Vitals


class Live:
    def __init__(self, app_id: str, engine: Callable[[], Engine]) -> None:
        self.app_id = app_id
        self.vitals = Vitals()
        self.activity = self.vitals.activity
        self.recent_scores = self.vitals.recent_scores
        self.unhealthy = self.vitals.stuck
        self._engine = engine

    def on_outcomes(self, author: str, outcomes: NDArray[np.void], repeats: int) -> None:
        self.vitals.count_learned(author, outcomes, repeats)

    def engine_status(self) -> EngineStatus | None:
        if not self.vitals.restored:
            return None
        with self.vitals.ledger_lock:
            return self._engine().status()

    def unready(self) -> str | None:
        return self.vitals.not_ready

    def report_html(self) -> str:
        raise NotImplementedError
