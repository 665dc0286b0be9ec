"""Reads Python source, and rewrites it to call our ops. It knows nothing of transformers.

Code is read and not run, because a trace or a numerical probe shows only one branch, for one shape
and dtype. The reader follows only assignments, known operations and calls that it can read, so a
match holds for every input. Attributes such as `eps` stay expressions, and are evaluated on every
call.
"""
