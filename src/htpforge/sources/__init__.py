"""Inputs given as URLs or archives."""
