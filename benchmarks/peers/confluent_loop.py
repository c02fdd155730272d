import json
import sys
import time

from confluent_kafka import Consumer, Producer

from benchmarks.peers.window import Window


def main(bootstrap: str, app: str) -> None:
    reading = {"group.id": app, "auto.offset.reset": "earliest", "enable.auto.commit": False}
    # The default backoff of a second starves a consumer that keeps up with a backlog.
    consumer = Consumer({"bootstrap.servers": bootstrap, "fetch.queue.backoff.ms": 50, **reading})
    producer = Producer({"bootstrap.servers": bootstrap, "transactional.id": app})
    consumer.subscribe([f"{app}.events"])
    producer.init_transactions()
    window, decisions = Window(), f"{app}.decisions"
    while True:
        producer.begin_transaction()
        deadline = time.monotonic() + 0.1
        while time.monotonic() < deadline:
            if (message := consumer.poll(0.1)) and not message.error():
                decision = window.decide(json.loads(message.value()))
                producer.produce(decisions, json.dumps(decision), message.key())
        offsets = consumer.position(consumer.assignment())
        producer.send_offsets_to_transaction(offsets, consumer.consumer_group_metadata())
        producer.commit_transaction()


if __name__ == "__main__":
    main(*sys.argv[1:])
