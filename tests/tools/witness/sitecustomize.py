"""Stands for a user's own start-up file, and notes which ops each process calls, in any thread.

The folder that `WITNESS` names gets an empty file, PID.OP, at an op's first call.
"""

import os
import runpy
from pathlib import Path

libraries = []


def watch():
    import torch

    from pypto_ops.core.op import OPS

    def noting(op):
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

        def call(keys, *args, **kwargs):
            Path(os.environ["WITNESS"], f"{os.getpid()}.{op.name}").touch()
            return op.inner.redispatch(keys & below, *args, **kwargs)

        return call

    libraries.append(torch.library.Library("pypto", "IMPL"))
    for op in set(OPS.values()):
        libraries[0].impl(op.inner, noting(op), "BackendSelect", with_keyset=True)


imports = runpy.run_path(str(Path(__file__).parents[3] / "pypto_ops" / "_imports.py"))
imports["after_import"]("pypto_ops.ops", watch)
