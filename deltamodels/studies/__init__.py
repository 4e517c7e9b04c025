"""Studies: a spec is planned into units (fits), each unit returns cells (result rows), and the cells are reported."""
