apiVersion: v1
kind: Service
metadata:
  name: stream-pv
spec:
  # Headless, so that Prometheus scrapes every worker, also while it restores.
  clusterIP: None
  publishNotReadyAddresses: true
  ports:
    - name: http
      port: 9108
      targetPort: http
