"""The classes and functions that programs use. `localspec/__init__.py` lists the public names."""
