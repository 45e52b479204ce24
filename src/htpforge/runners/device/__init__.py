"""A phone or a board, reached by ssh or adb. Nothing here has run on one."""
