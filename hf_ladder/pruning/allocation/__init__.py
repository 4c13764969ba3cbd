"""Allocations: deciding how many weights each matrix loses."""
