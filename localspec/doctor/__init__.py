"""The checks of `doctor --report`. Start at `series.py`."""
