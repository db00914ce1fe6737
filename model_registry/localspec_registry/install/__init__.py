"""Adds models to the library, and removes them."""
