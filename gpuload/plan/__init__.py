"""Which samples form which batch on which rank. Integers only: nothing here does I/O."""
