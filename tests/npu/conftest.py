import sys
from types import SimpleNamespace

import pytest
import torch

from pypto_ops._extras import require
from pypto_ops.npu import launch as launcher

from .stand_ins import Hardware, StandIn


@pytest.fixture
def stand_in(npu, monkeypatch):
    """Makes the launcher take the simulated device for a card that no kernel has run on yet."""
    if not launcher.is_simulated():
        pytest.skip("a process with a card cannot have the simulated device")
    card = StandIn(launcher._simulator)
    monkeypatch.setattr(launcher, "_simulator", None)
    monkeypatch.setattr(launcher, "_bound_device", None)
    monkeypatch.setitem(
        sys.modules, "torch_npu", SimpleNamespace(get_npu_format=card.get_npu_format)
    )
    monkeypatch.setattr(torch.npu, "current_stream", lambda: card)
    monkeypatch.setattr(torch.npu, "is_current_stream_capturing", lambda: bool(card.capturing))
    monkeypatch.setattr(require("pypto").pypto_impl, "LaunchKernelTorch", card.native_launch)
    return card


@pytest.fixture(params=["stand-in", pytest.param("hardware", marks=pytest.mark.hardware)])
def backend(request):
    return Hardware() if request.param == "hardware" else request.getfixturevalue("stand_in")
