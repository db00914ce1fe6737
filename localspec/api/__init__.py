"""What programs hold. `localspec/__init__.py` lists the public names."""
