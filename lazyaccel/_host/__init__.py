"""Reads this machine and this process, as a guest in somebody else's program."""
