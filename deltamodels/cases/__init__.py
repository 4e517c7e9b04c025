"""The case base, single case records, and filters on cases."""
