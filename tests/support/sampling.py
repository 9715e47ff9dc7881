"""Which cases of a slow test run on every commit. `make release-check` runs the others."""


def covering(cases, most):
    """A few of the `cases` that together have every value of every argument, or the best `most` of those.

    A case is a set of pairs of an argument and its value's place. The result is the chosen cases' places.
    """
    # Steps of the golden ratio break ties, so that the choice spreads over the list.
    order = sorted(range(len(cases)), key=lambda n: n * 0.618034 % 1)
    missing, chosen = set().union(*cases), []
    while missing and len(chosen) < most:
        chosen.append(max(order, key=lambda n: len(cases[n] & missing)))
        missing -= cases[chosen[-1]]
    return chosen
