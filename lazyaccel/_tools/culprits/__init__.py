"""Finds the line that starts a runtime: `watch`, `trace` and `check-import`."""
