"""Repeated eager calls, run from a record of their ops, without the Python that chose those ops."""
