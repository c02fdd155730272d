"""Memory and speed as pending decisions pile up, and memory over a long stream. Linux only.

python -m benchmarks.scale [--events 10000000]
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

from benchmarks import daemons
from benchmarks.daemons import Load, product
from devtools.broker import Cluster
from devtools.workers import Application, WorkerProcess, eventually

STEPS = 10


def _in_steps(app: Application, worker: WorkerProcess, load: Load) -> None:
    worker.ready().scrape()
    labelled = 0
    for step in range(STEPS + 1):
        cpu = daemons.cpu_seconds(worker)
        labelled += daemons.fill(app, load, step * load.events)
        daemons.await_commits(app, worker, load.late)
        eventually(lambda: worker.metric("labelled_events"), 600, labelled)
        rate = load.events / (daemons.cpu_seconds(worker) - cpu)
        print(
            f"  {(step + 1) * load.events:11,} events"
            f"{worker.metric('pending_decisions'):12,.0f} pending"
            f"{rate:9,.0f} per CPU-second{daemons.memory_megabytes(worker, 'VmRSS'):5.0f} MB,"
            f" peak {daemons.memory_megabytes(worker):.0f}",
            flush=True,
        )


def pending(bootstrap: str, directory: Path, events: int) -> None:
    print("10% labelled late, and nothing expires")
    load = Load(round(events / STEPS / 0.9), late=True)
    with daemons.application(bootstrap, directory, load) as app:
        worker = product()(app)
        _in_steps(app, worker, load)
        held = worker.metric("pending_decisions")
        size = sum(path.stat().st_size for path in (directory / "state").rglob("*"))
        print(f"  {size / (STEPS + 1) / load.events:.0f} bytes of disk an event")
        for disk in ("its disk", "an empty disk"):
            worker.stop()
            if disk != "its disk":
                shutil.rmtree(directory / "state")
            began = time.monotonic()
            worker = product()(app).ready(600)
            seconds, peak = time.monotonic() - began, daemons.memory_megabytes(worker)
            eventually(lambda worker=worker: worker.metric("pending_decisions"), expected=held)
            print(f"  restart with {disk}: ready in {seconds:.1f} s, peak {peak:.0f} MB")


def steady(bootstrap: str, directory: Path, events: int) -> None:
    for title, load, flags in (
        ("10% labelled inline", Load(events // STEPS), []),
        (
            "10% labelled late, 10 s timeout",
            Load(events // STEPS, late=True),
            ["--label-timeout=10s"],
        ),
    ):
        print(title)
        with daemons.application(bootstrap, directory, load) as app:
            _in_steps(app, product(*flags)(app), load)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--events", type=int, default=10_000_000)
    events = parser.parse_args().events
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder, "kafka")) as cluster:
        pending(cluster.bootstrap, Path(folder), events)
        steady(cluster.bootstrap, Path(folder), events)


if __name__ == "__main__":
    main()
