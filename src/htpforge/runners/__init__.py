"""What executes a context binary."""
