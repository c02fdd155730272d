"""Check the dashboard against the models in Grafana's SDK (`grafana-foundation-sdk`).

The SDK drops what its schema does not know, so whatever survives a round trip is valid.
"""

import json
from collections.abc import Iterator
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard


def lost(ours: object, theirs: object, path: str) -> Iterator[str]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key, value in ours.items():
            yield from lost(value, theirs.get(key), f"{path}.{key}")
    elif isinstance(ours, list) and isinstance(theirs, list):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            yield from lost(*pair, f"{path}[{index}]")
    elif ours != theirs:
        yield path


if __name__ == "__main__":
    register_default_plugins()
    text = (Path(__file__).parent / "dashboards" / "stream-pv.json").read_text()
    parsed = json.loads(JSONEncoder().encode(Dashboard.from_json(json.loads(text))))
    if unknown := list(lost(json.loads(text), parsed, "dashboard")):
        raise SystemExit("Unknown to Grafana's schema:\n" + "\n".join(unknown))
    print("The dashboard fits Grafana's schema.")
