"""Starts workers, and gives each its devices."""
