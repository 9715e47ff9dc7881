"""The softmax of Gaussian logits, and the steps of the method "margin"."""

# A class at or below this logit or log-probability is masked, and its noise does not count. It also stands
# for a log-probability of −inf, whose product with a probability of zero would be NaN.
MASKED = -1e4
