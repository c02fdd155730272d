from contextlib import ExitStack

import pytest

from devtools.workers import Application


@pytest.fixture
def application(kafka, tmp_path):
    """Makes applications on the shared broker, and kills their workers afterwards."""
    made = []
    with ExitStack() as stack:

        def make(*flags, **layout):
            made.append(
                stack.enter_context(Application(kafka.bootstrap, tmp_path, *flags, **layout))
            )
            return made[-1]

        yield make
    for worker in (worker for app in made for worker in app.workers):
        print(f"--- worker {worker.process.pid}\n{worker.log[-3000:]}")
        assert "Traceback" not in worker.log
