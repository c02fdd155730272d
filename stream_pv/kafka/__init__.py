"""The daemon: the engine between Kafka topics."""
