"""Training of the method `twin`. The module `trainer` describes the algorithm."""
