"""Runs frame plans: whole models as fixed lists of steps, on one stream or many."""
