"""Loops over raw pointers. They hold no GIL and trust their arguments."""
