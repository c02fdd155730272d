"""Shows a running engine to the HTTP threads."""

import html
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from stream_pv.engine.engine import Engine
from stream_pv.engine.status import EngineStatus
from stream_pv.kafka.settings import Settings
from stream_pv.ledger.ledger import Ledger
from stream_pv.records.batches import UNKNOWN
from stream_pv.report import Track, build_report, live_inputs, render_html
from stream_pv.vitals import Vitals


class Live:
    def __init__(self, app_id: str, engine: Callable[[], Engine]) -> None:
        self.app_id = app_id
        self.vitals = Vitals()
        self.activity = self.vitals.activity
        self.recent_scores = self.vitals.recent_scores
        self.unhealthy = self.vitals.stuck
        self._engine = engine
        self._track = Track()

    def on_outcomes(self, author: str, outcomes: NDArray[np.void], repeats: int) -> None:
        """Call it with the ledger's lock held."""
        self.vitals.count_learned(author, outcomes, repeats)
        if self.vitals.restored:  # the report's axis is the time at which a label was learned
            first = outcomes.compress(outcomes["previous_label"] == UNKNOWN)
            self._track.add_outcomes(first, time.time())

    def engine_status(self) -> EngineStatus | None:
        if not self.vitals.restored:
            return None
        with self.vitals.ledger_lock:
            return self._engine().status()

    def unready(self) -> str | None:
        return self.vitals.not_ready

    def report_html(self) -> str:
        if not self.vitals.restored:
            return f"<!doctype html><p>Not ready: {html.escape(str(self.unready()))}."
        with self.vitals.ledger_lock:
            engine = self._engine()
            *_, newest = engine.versions
            inputs = live_inputs(
                self.app_id if newest.name is None else f"{self.app_id}, version {newest.name}",
                engine.scoring.names,
                newest.decider,
                self._track,
                lower_is_positive=engine.scoring.lower_is_positive,
            )
        return render_html(build_report(inputs))


def watched_ledger(settings: Settings) -> tuple[Live, Ledger]:
    live = Live(settings.app_id, lambda: ledger.engine)
    ledger: Ledger = Ledger(settings.scoring, settings.model_key, live.on_outcomes)
    return live, ledger
