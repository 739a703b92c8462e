"""Applying specs to rows in memory with the loader's own code, so that serving sees what training saw."""
