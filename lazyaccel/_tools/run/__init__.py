"""Has every Python of an unedited program call one of our functions before its first line.

launch.py                   site/sitecustomize.py           startup.py
puts `site` on PYTHONPATH,  is imported by each Python  ->  makes the calls: defer() for `run`,
and the calls in variables  that inherits the variables     the tracer for `trace`
"""
