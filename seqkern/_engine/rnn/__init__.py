"""Runs recurrent layers of any cell, forwards and backwards. Only a descriptor names gates."""
