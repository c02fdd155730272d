"""Break the model on purpose and watch the shipped rate alert fire. Takes about ten minutes.

python -m benchmarks.alert
"""

import tempfile
import time
from pathlib import Path

from devtools.stack import Stack

HEALTHY_EVENTS = 36_000
ALERT = 'ALERTS{alertname="StreamPvRateAboveTarget", rate="fpr"}'
FPR = '{segment="", rate="fpr"}'
COLUMNS = {
    "events": "sum(stream_pv_decisions_total)",
    "FPR": f"app_segment:stream_pv_rate:max{FPR}",
    "limit": f"app_segment:stream_pv_rate_limit:max{FPR}",
}


def watch(stack: Stack) -> None:
    print("seconds", *COLUMNS, "alert", sep="\t")
    start = time.monotonic()
    for elapsed in range(15, 900, 15):
        time.sleep(max(0, start + elapsed - time.monotonic()))
        events, fpr, limit = (sum(value for _, value in stack.query(q)) for q in COLUMNS.values())
        state = next((labels["alertstate"] for labels, _ in stack.query(ALERT)), "silent")
        print(f"{elapsed}\t{events:.0f}\t{fpr:.3f}\t{limit:.3f}\t{state}", flush=True)
        if events < HEALTHY_EVENTS and state != "silent":
            raise SystemExit("The alert stirred on a healthy stream.")
        if state == "firing":
            return
    raise SystemExit("The alert did not fire.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, Stack(Path(directory)) as stack:
        stack.add_workers(2)
        stack.start("traffic", {"TRAFFIC_BREAK_AFTER": str(HEALTHY_EVENTS)})
        print(f"The model breaks after {HEALTHY_EVENTS:,} events.")
        watch(stack)
