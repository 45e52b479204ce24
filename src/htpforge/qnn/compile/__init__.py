"""From QNN graphs to a context binary, its description and its wrapper."""
