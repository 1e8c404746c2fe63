"""Finds the line that starts a runtime, and says what to do about it.

`watch` catches a start in this process, with traps that are made of `native` libraries and `gates`.
Two commands run it in other processes, and `cures` gives the advice for all three:

    trace         <- a journal --  trace_child         in each Python of a program, on the real GPU
    check_import  <- a channel --  check_import_child  imports one module, on `stand_in_machine`
"""
