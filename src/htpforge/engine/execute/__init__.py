"""Running one task in a process of its own."""
