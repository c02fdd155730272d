from collections import deque

from sortedcontainers import SortedList


class Window:
    def __init__(self, target: float = 0.05, size: int = 2000) -> None:
        self._target, self._size = target, size
        self._sorted, self._by_age = SortedList(), deque()

    def decide(self, event: dict) -> dict:
        score, n = event["score"], len(self._sorted)
        p0 = (n - self._sorted.bisect_left(score) + 1) / (n + 1)
        decision = "reject" if p0 <= self._target else "accept"
        self.learn(score, event.get("label"))
        return {"id": event["id"], "score": score, "decision": decision, "p0": p0}

    def learn(self, score: float, label: int | None) -> None:
        if label == 0:
            self._sorted.add(score)
            self._by_age.append(score)
            if len(self._by_age) > self._size:
                self._sorted.remove(self._by_age.popleft())
