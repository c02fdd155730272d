"""What a process offers to monitoring."""

from typing import Protocol

from stream_pv.engine.status import Activity, EngineStatus


class Source(Protocol):
    """Every method is called from HTTP threads, several at once."""

    @property
    def app_id(self) -> str: ...

    def engine_status(self) -> EngineStatus | None:
        """None while the calibration is being restored."""

    def activity(self) -> Activity:
        """A copy."""

    def recent_scores(self) -> list[float]:
        """A bounded sample of the scores that came since the last call, in order."""

    def unhealthy(self) -> str | None:
        """Why the process should be restarted, if it should. Never waits for the main loop."""

    def unready(self) -> str | None:
        """Why the process is not deciding, if it is not. Never waits for the main loop."""

    def report_html(self) -> str: ...
