"""What a job would need at another size, and how long its steps would take after a fix."""
