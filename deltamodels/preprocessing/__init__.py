"""Conversion of typed columns to arrays, and assignment of case ids."""
