"""Ways into and out of a trace."""
