"""Each solver takes the Gauss-Newton operator, and inverts it into a form."""
