"""Reads the logs that say which files are data: those of Delta, Iceberg, Databricks and Spark streaming."""
