"""Everything that imports Dask."""
