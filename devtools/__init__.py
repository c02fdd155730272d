"""Tools for tests and benchmarks. They are not part of the installed package."""
