apiVersion: 1
providers:
  - name: stream-pv
    type: file
    options:
      path: /etc/grafana/dashboards
