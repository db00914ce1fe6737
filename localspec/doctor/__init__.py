"""This package has the checks of `doctor --report`. Start reading at `runner.py`."""
