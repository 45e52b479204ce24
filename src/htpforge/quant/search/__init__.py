"""Choosing between candidates: the recipes, and `precision: auto`."""
