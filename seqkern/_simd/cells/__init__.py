"""The elementwise part of each cell, forward beside backward."""
