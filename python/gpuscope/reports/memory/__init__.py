"""Sections on where the memory went."""
