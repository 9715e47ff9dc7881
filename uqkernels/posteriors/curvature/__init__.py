"""From a model and its training data to a form: the Gauss-Newton operator, and its solvers."""
