"""Language models: generating text with the uncertainty of each token, and scoring given answers."""
