"""Makes this library part of the key of Inductor's and AOTAutograd's caches.

Cached code has our lowerings, fakes and backward formulas baked in, and torch's keys know only
the ops' names.
"""

import hashlib
from pathlib import Path

from torch._inductor.codegen.common import custom_backend_passes
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch.fx import GraphModule


def package_hash(package: Path) -> str:
    """A hash of the package's Python source and compiled libraries. Unlike a version number, it
    also changes with an edit or a rebuild."""
    digest = hashlib.sha256()
    for path in sorted([*package.rglob("*.py"), *package.glob("*.so")]):
        digest.update(path.relative_to(package).as_posix().encode())
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


class _CacheKey(CustomGraphModulePass):
    def __init__(self) -> None:
        # Read now, so that an upgrade on disk cannot lend its key to a process with the old code.
        self._hash = package_hash(Path(__file__).parents[1])

    def __call__(self, gm: GraphModule) -> None:
        """Changes nothing: the pass is registered for its `uuid`."""

    def uuid(self) -> str:
        return self._hash


def register() -> None:
    # Every key hashes the passes of all devices, so an entry under a name that is no device
    # reaches plain torch.compile too. The pass slots in Inductor's config belong to the user,
    # and torch_npu overwrites them.
    custom_backend_passes["pypto_ops"] = _CacheKey()
