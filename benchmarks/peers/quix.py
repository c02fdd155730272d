import sys

from quixstreams import Application, State

from benchmarks.peers.window import Window


def main(bootstrap: str, app_id: str, commit_interval: str, state_dir: str | None = None) -> None:
    """With a state directory, labels come on their own topic, keyed and partitioned like events."""
    app = Application(
        bootstrap,
        consumer_group=app_id,
        auto_offset_reset="earliest",
        processing_guarantee="exactly-once",
        commit_interval=float(commit_interval),
        consumer_extra_config={"fetch.queue.backoff.ms": 50},
        state_dir=state_dir,
        loglevel="WARNING",
    )
    window = Window()

    def join(record: dict, state: State) -> dict | None:
        if "score" in record:
            state.set("score", record["score"])
            return window.decide(record)
        if (score := state.get("score")) is not None:
            window.learn(score, record["label"])
            state.delete("score")
        return None

    stream = app.dataframe(app.topic(f"{app_id}.events"))
    if state_dir is None:
        stream = stream.apply(window.decide)
    else:
        stream = stream.concat(app.dataframe(app.topic(f"{app_id}.labels")))
        stream = stream.apply(join, stateful=True).filter(bool)
    stream.to_topic(app.topic(f"{app_id}.decisions"))
    app.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
