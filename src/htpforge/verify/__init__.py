"""A context binary on the emulator, against the float model."""
