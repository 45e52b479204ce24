"""The QNN graph: lowering to it, its files, compiling and running it."""
