"""Rewriting a data set as Parquet that loads well. `stages` explains the method."""
