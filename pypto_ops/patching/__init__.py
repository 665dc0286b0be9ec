"""Makes one instance of a model run on this library's ops.

"Stock" means code as it runs without the patch. No existing class, module global or torch flag
changes. For each kind of module, `engine.patch` does this:

1. Read its methods, and the helpers and children that they call, as a graph (`reader/`).
2. Find the formulas of `pypto_ops.formulas` in that graph (`reader/runs.py`).
3. Let each rule edit the code, or replace the whole forward (`rules.py`).
4. Compile a private copy (`reader/rewrite.py`). Each op in it is guarded by a check of the facts
   that the reader assumed (`guards.py`).
5. Store the copies in a plan (`plan.py`), and give the module a subclass whose methods follow that
   plan (`classes.py`, `state.py`).
6. Ask the same rules and checks which ops run, and why the others do not (`reasons.py`).

docs/architecture.md#the-patcher gives the principles behind this design.
"""
