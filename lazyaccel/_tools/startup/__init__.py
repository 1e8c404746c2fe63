"""Has every Python of an unedited program call one of our functions as it starts.

`run` and `trace` put a `sitecustomize` on PYTHONPATH, which the program's children inherit.
"""

from ._begin import begin, forget, unshadow, users_file
from ._program import command_for, escapes, variables

__all__ = ["begin", "command_for", "escapes", "forget", "unshadow", "users_file", "variables"]
