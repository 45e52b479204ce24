"""Rewrites of the lowered graph that add no rounding, and win by the estimates for several chips."""
