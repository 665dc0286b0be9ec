"""CPU timings. Each module but `harness` and `report` has a `cases()` that yields `Case`s."""
