"""The adapter for confluent-kafka, which wraps librdkafka."""
