"""Runs an unmodified model, and hands each torch call on an uncertain value to an engine."""
