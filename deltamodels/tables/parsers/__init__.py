"""Parsers for the text of numbers, dates, times and durations."""
