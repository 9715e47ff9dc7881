"""Predictors as graphs of ops: frozen for serving, compiled and exported."""

from uqkernels.serving import packed  # noqa: F401  A saved program needs its ops to be registered.
