"""Sets localspec up and tests it on Windows's Python, under Wine."""
