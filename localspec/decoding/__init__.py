"""The one decode loop, and verification."""
