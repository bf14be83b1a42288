"""Plain float64 NumPy versions of the kernels, written for clarity."""
