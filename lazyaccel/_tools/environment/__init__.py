"""The Python environment: what is installed in it, by which tool, and how to change that."""
