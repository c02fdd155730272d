"""The same job as a team would write it without stream-pv, each with exactly-once delivery.

They do less than the product: one p-value, no drift correction, no metrics, no dead letters, and
a window that a restart loses.
"""
