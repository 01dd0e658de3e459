import re

import pytest
import torch

from finetune.inference.runtime.linear import BitsAndBytesInt8, Float, create_kernel
from finetune.model import torch_internals
from finetune.model.device import disable_cudnn_attention, has_cpu_feature, has_fast_int8
from tests.support import ROOT

CPU = torch.device("cpu")
PROBES = (torch_internals.has_packed_linear, torch_internals.has_int8_matmul, torch_internals.has_packed_int8_linear)


@pytest.fixture(autouse=True)
def clear_probe_caches():
    for probe in PROBES:
        probe.cache_clear()
    yield
    for probe in PROBES:
        probe.cache_clear()


@pytest.mark.skipif(not has_cpu_feature("avx2"), reason="needs an x86 processor")
def test_private_operators_work_in_the_installed_torch():
    assert all(probe() for probe in PROBES)


@pytest.mark.parametrize(
    "replacement", [lambda: None, lambda *arguments: torch.zeros(32, 8)], ids=["signature", "result"]
)
def test_changed_operators_select_public_kernels(monkeypatch, replacement):
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", replacement)
    monkeypatch.setattr(torch, "_int_mm", replacement)
    monkeypatch.setattr(torch.ops.onednn.qlinear_pointwise, "default", replacement)
    assert type(create_kernel("full", torch.float32, CPU)) is Float
    assert type(create_kernel("int8", torch.float32, CPU)) is BitsAndBytesInt8
    assert not has_fast_int8(CPU)


def test_no_other_module_uses_a_private_torch_api():
    pattern = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]")
    paths = (ROOT / "finetune").rglob("*.py")
    assert [path.name for path in paths if pattern.search(path.read_text())] == ["torch_internals.py"]


def test_disable_cudnn_attention_restores_the_flag():
    with disable_cudnn_attention():
        with disable_cudnn_attention():
            pass
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()
