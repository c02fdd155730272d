import json
import os
import shutil

import pytest
import yaml

from devtools.stack import ROOT

DEPLOY = ROOT / "deploy"


@pytest.fixture(scope="session")
def prometheus_tools():
    if not (shutil.which("prometheus") and shutil.which("promtool")):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("needs `prometheus` and `promtool` on the PATH: apt-get install prometheus")


@pytest.fixture(scope="session")
def rules():
    files = (DEPLOY / "prometheus" / name for name in ("recording.yml", "alerts.yml"))
    groups = [group for file in files for group in yaml.safe_load(file.read_text())["groups"]]
    return [rule for group in groups for rule in group["rules"]]


@pytest.fixture(scope="session")
def dashboard():
    return json.loads((DEPLOY / "grafana" / "dashboards" / "stream-pv.json").read_text())
