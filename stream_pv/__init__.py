"""Hold a classifier's error rates at a target on a drifting stream."""
