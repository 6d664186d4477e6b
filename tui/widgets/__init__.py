"""The parts that screens are made of. None of them reads a trace."""
