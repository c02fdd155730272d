import json
import sys
import time

from kafka import KafkaConsumer, KafkaProducer, OffsetAndMetadata

from benchmarks.peers.window import Window


def main(bootstrap: str, app: str) -> None:
    consumer = KafkaConsumer(
        f"{app}.events",
        bootstrap_servers=bootstrap,
        group_id=app,
        auto_offset_reset="earliest",
        enable_auto_commit=False,
        isolation_level="read_committed",
    )
    producer = KafkaProducer(bootstrap_servers=bootstrap, transactional_id=app)
    producer.init_transactions()
    window, decisions = Window(), f"{app}.decisions"
    while True:
        producer.begin_transaction()
        offsets, deadline = {}, time.monotonic() + 0.1
        while not offsets or time.monotonic() < deadline:
            for partition, records in consumer.poll(100).items():
                for record in records:
                    decision = window.decide(json.loads(record.value))
                    producer.send(decisions, json.dumps(decision).encode(), record.key)
                offsets[partition] = OffsetAndMetadata(records[-1].offset + 1, "", -1)
        producer.send_offsets_to_transaction(offsets, consumer.group_metadata())
        producer.commit_transaction()


if __name__ == "__main__":
    main(*sys.argv[1:])
