"""Which device `VLLM_NPU_SPEC_DEVICE` and the host select."""

from importlib import metadata

import pytest
import vllm.platforms

from vllm_npu_spec import register
from vllm_npu_spec.devices import selection

PLATFORM = "vllm_npu_spec.platform.NpuSpecPlatform"


@pytest.fixture
def host(tmp_path, monkeypatch):
    def make(setting, nodes=(), own_platform=None):
        for node in nodes:
            (tmp_path / node).touch()
        monkeypatch.setattr(selection, "DEVICE_NODES", tmp_path)
        probes = {"broken": lambda: 1 / 0, "cuda": lambda: own_platform}
        monkeypatch.setattr(vllm.platforms, "builtin_platform_plugins", probes)
        monkeypatch.delenv(selection.VARIABLE, raising=False)
        if setting is not None:
            monkeypatch.setenv(selection.VARIABLE, setting)
        selection.takes_over.cache_clear()

    yield make
    selection.takes_over.cache_clear()


@pytest.mark.parametrize(
    ("typed", "name"), [("NPU", "npu"), (" npu ", "npu"), ("Cuda\n", "cuda"), ("cpu", "cpu")]
)
def test_a_named_device_wins_over_the_host(host, typed, name):
    host(typed, ["davinci0"], "Cuda")
    selection.check_requested()
    assert (register(), selection.device_name()) == (PLATFORM, name)


@pytest.mark.parametrize("typed", [None, "", " ", "AUTO"])
def test_auto_takes_an_npu(host, typed):
    host(typed, ["davinci3"], "Cuda")
    selection.check_requested()
    assert (register(), selection.device_name()) == (PLATFORM, "npu")


def test_auto_leaves_vllm_on_its_own_platform(host, plugin_log):
    host(None, own_platform="Cuda")
    assert register() is None
    assert "VLLM_NPU_SPEC_DEVICE=cuda" in plugin_log.text


def test_auto_falls_back_to_the_cpu_and_says_so(host, plugin_log):
    host(None, ["davinci_manager"])
    assert (register(), selection.device_name()) == (PLATFORM, "cpu")
    assert "CPU fallback" in plugin_log.text


def test_a_misspelt_device_is_refused_where_vllm_lets_errors_through(host):
    host("nup", own_platform="Cuda")
    assert register() == PLATFORM
    with pytest.raises(ValueError, match=r"'nup' names no device\. Use auto, npu, cuda or cpu"):
        selection.check_requested()


def test_the_advised_plugin_name_is_the_entry_points():
    entry = metadata.entry_points(group="vllm.platform_plugins")[selection.PLUGIN]
    assert entry.load() is register
