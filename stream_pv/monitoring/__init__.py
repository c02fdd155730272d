"""What operators see of a running process: metrics, health probes and logs."""
