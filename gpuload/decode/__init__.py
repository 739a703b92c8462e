"""load: from pieces of shards to blocks, through a decoder and pack."""
