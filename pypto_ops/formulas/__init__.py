"""The maths of each op, written in plain torch so that it can be recognised in other code.

`patch` searches a model's source for these formulas, and the compile backend searches Dynamo's
graphs. `table.py` lists them, `formula.py` turns one into a pattern, and `terms.py` matches it.
"""
