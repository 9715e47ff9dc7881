"""Models and data that several test files use."""
