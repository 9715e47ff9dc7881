"""From the distribution of an output to probabilities, intervals and decisions."""
