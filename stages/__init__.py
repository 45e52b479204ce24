"""The built-in stage types, one a file. They are loaded by name, never imported statically."""
