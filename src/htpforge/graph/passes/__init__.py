"""Exact rewrites, one a file. Each module gives rules; `htpforge.graph.rewrite` orders them."""
