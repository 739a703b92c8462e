"""Writing and reading `_common_metadata`: the schema, and indexes of row groups."""
