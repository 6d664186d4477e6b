"""Results laid out for people and for scripts. Reports use only the public API."""
