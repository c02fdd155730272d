"""Bytes to columns and back: the JSON records, and the rules for every value in them."""
