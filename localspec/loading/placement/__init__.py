"""Decides which layers go on which device."""
