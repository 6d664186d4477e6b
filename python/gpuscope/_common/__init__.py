"""Helpers that know nothing of traces. Every layer may use them, and they use no layer."""
