"""One folder for each tool. Others import only what its `__init__.py` offers."""
