"""Files by their content, and what a repo remembers."""
