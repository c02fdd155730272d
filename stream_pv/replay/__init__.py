"""The engine over history: every label is learned at the very row where it became known."""
