"""Proving which positions matter, and running row-wise layers on those alone."""
