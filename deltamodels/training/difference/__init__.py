"""Training of the paper's three methods."""
