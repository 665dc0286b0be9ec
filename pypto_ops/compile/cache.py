"""Adds this library's code to the cache keys of Inductor and AOTAutograd.

Cached code has our lowerings, fakes and backward formulas baked in, but torch's keys contain only
the ops' names.
"""

import hashlib
from pathlib import Path

from torch._inductor.codegen.common import custom_backend_passes
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch.fx import GraphModule


def package_hash(package: Path) -> str:
    """Hashes the package's source and libraries, so any edit or rebuild changes the result."""
    digest = hashlib.sha256()
    for path in sorted([*package.rglob("*.py"), *package.glob("*.so")]):
        digest.update(path.relative_to(package).as_posix().encode())
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


class _CacheKey(CustomGraphModulePass):
    def __init__(self) -> None:
        # Hash now: after an upgrade on disk, this process would still be running the old code.
        self._hash = package_hash(Path(__file__).parents[1])

    def __call__(self, gm: GraphModule) -> None:
        """Changes nothing: the pass is registered for its `uuid`."""

    def uuid(self) -> str:
        return self._hash


def register() -> None:
    # Every cache key includes the custom passes of all devices, so an entry under a made-up device
    # name affects plain torch.compile too. The pass slots in Inductor's config are not an option:
    # they belong to the user, and torch_npu overwrites them.
    custom_backend_passes["pypto_ops"] = _CacheKey()
