"""How a column or a struct's field is named."""

ColumnPath = tuple[str, ...]


def format_column(path: ColumnPath) -> str:
    """A column as users write it."""
    return repr(path[0] if len(path) == 1 else path)


def dotted_name(path: ColumnPath) -> str:
    """A column's name where it must be a string, as in a batch or in JSON."""
    return ".".join(path)
