"""Copies, gathers and sums over rows."""
