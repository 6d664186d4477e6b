"""The parts of analyses that work on whole frames, under the names of the core's topics."""
