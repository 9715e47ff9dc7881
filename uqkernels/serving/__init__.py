"""Predictors as graphs of ops: frozen for serving, compiled and exported."""
