"""Runs a server without a terminal: detached, or as the system's service at login."""
