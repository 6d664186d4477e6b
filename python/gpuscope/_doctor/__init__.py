"""What `gpuscope doctor` does."""
