"""Leaf arithmetic, written once and compiled per instruction set and float type."""
