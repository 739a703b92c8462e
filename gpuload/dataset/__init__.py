"""Files, and the index of their shards."""
