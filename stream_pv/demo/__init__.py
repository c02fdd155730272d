"""A real stream through the real engine, for a first look."""
