"""Fitting, evaluation and export. No module outside this package imports TensorFlow."""
