"""How to reach a cluster: said once, and used for every connection to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

CLIENTS = ("auto", "kafka-python", "confluent-kafka")
SECURITY_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
SASL_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER")


@dataclass(frozen=True)
class Connection:
    bootstrap_servers: str
    client: str = "auto"
    security_protocol: str = "PLAINTEXT"
    ssl_ca_file: Path | None = None
    ssl_cert_file: Path | None = None
    ssl_key_file: Path | None = None
    ssl_key_password: str | None = field(default=None, repr=False)
    sasl_mechanism: str | None = None
    sasl_username: str | None = None
    sasl_password: str | None = field(default=None, repr=False)
    oauth_token_file: Path | None = None
    properties: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Other client settings, by their dotted names. They may hold secrets."""
