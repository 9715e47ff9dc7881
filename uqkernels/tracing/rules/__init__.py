"""What all engines share about torch's functions: tables of their kinds, and rewrites in simpler ones."""
