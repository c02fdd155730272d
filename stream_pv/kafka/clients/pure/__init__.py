"""The adapter for kafka-python, which is pure Python.

It reaches past the library's public interface in a few places, each with its reason beside it.
That is why the dependency is held to one minor version.
"""
