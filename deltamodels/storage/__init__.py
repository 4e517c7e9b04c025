"""The stored formats of the home directory, and atomic writes to them."""
