"""Ops that are written out in others, which HTP has. `catalog` has them all."""
