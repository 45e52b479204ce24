"""Qualcomm's libraries: finding them, and calling them in a child process."""
