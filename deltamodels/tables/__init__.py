"""Reading of files and DataFrames into typed columns. Nothing is re-exported, since some modules import pyarrow."""
