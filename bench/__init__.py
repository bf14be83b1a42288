"""asv suites (suite_*.py), and the comparison with other libraries (compare.py)."""
