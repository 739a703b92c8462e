"""The specs, resolved against the schema into a block layout."""
