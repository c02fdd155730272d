apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: stream-pv
spec:
  maxUnavailable: 1
  # With Kafka down no worker is ready, and that should not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: stream-pv
