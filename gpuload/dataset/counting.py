"""Counting the rows that filters and splits select in a file. Rows are read only where statistics cannot tell."""

from collections.abc import Sequence

from gpuload.dataset.mapped_selection import MappedSelection
from gpuload.dataset.pruning import Passing, passing_by_statistics
from gpuload.dataset.summary import FileSummary, summarise
from gpuload.parquet.footer import Footer
from gpuload.parquet.row_group import DatasetView, RowGroup
from gpuload.storage.files import File, file_error_context
from gpuload.threads import thread_map


def count_selected_rows(views: Sequence[DatasetView], threads: int, file: File) -> list[FileSummary]:
    """Summarise `file` for each view. The views differ only in their hash ranges, so one read serves them all."""
    footer, selections = Footer(file), [view.selection for view in views]
    with file_error_context(file):
        passing = passing_by_statistics(footer, views[0])

    needs_rows = file.deleted or selections[0].hash_ranges or isinstance(selections[0], MappedSelection)

    def count_row_group(group: int) -> list[tuple[int, int]]:
        """Return the number of selected rows, and their digest, for each view."""
        if passing[group] is Passing.NONE or not footer.rows[group]:
            return [(0, 0)] * len(views)
        if passing[group] is Passing.ALL and not needs_rows:
            return [(footer.rows[group], 0)] * len(views)
        with file_error_context(file, group):
            row_group = RowGroup(file, group, footer, views[0], names=selections[0].reads)
            return [(rows.count, rows.digest) for rows in row_group.count_selected(selections)]

    by_group = thread_map("gpuload-count", threads, count_row_group, range(len(footer.rows)))
    by_view = ([results[number] for results in by_group] for number in range(len(views)))
    return [summarise(footer, [count for count, _ in pairs], [digest for _, digest in pairs]) for pairs in by_view]
