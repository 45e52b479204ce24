"""What a task's outputs depend on, and whether they are current."""
