"""Machines: the presets, files, and the mistakes in them."""

import dataclasses

import pytest
from simulating import simulated

import parallel_device as pdev
from parallel_device import errors
from parallel_device._simulator import machine as machines


@pytest.mark.parametrize("preset", ["h100", "a100", "h200"])
def test_presets_give_each_figures_source_and_survive_a_round_trip(preset, tmp_path):
    machine = pdev.Simulator(preset).machine
    keys = {field.name for field in dataclasses.fields(machine)} - {"name", "sources"}
    assert machine.sources.keys() == keys
    assert all(
        text.startswith(("measured", "vendor", "assumed")) for text in machine.sources.values()
    )
    (tmp_path / "copy.toml").write_text(machines.to_toml(machine))
    assert pdev.Simulator(tmp_path / "copy.toml").machine == machine


GOOD_FILE = (
    "memory_bytes = 1e9\nmemory_bandwidth = 1e11\nlink_bandwidth = 10_000_000_000\nflops = 1e12\n"
)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (GOOD_FILE + "link_latancy = 1e-6", "'link_latancy'. Did you mean 'link_latency'"),
        (GOOD_FILE + "link_latency = 5", "link_latency must be a number of seconds"),
        (GOOD_FILE + "devices_per_node = 8", "needs network_bandwidth"),
        (GOOD_FILE.replace("1e9", "80"), "memory_bytes must be a number of bytes"),
        (GOOD_FILE.replace("1e11", '"3 TB/s"'), "memory_bandwidth must be a number"),
        (GOOD_FILE.replace("1e12", "nan"), "flops.default"),
        (GOOD_FILE.replace("1e12", "{ flaot32 = 1e12 }"), "Did you mean 'float32'"),
        (
            GOOD_FILE.replace("flops = ", "[flops]\nfloat32 = ") + "link_latency = 0",
            "Move it above",
        ),
        (GOOD_FILE.replace("1e9", "80 GB"), "line 1"),
        ("", "needs flops, memory_bytes"),
    ],
)
def test_a_mistake_in_a_file_is_named(tmp_path, text, cause):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(errors.InvalidArgumentError, match=f"mine.toml: .*{cause}"):
        pdev.Simulator(tmp_path / "mine.toml")


def test_a_file_from_windows_works_and_a_missing_one_is_named(tmp_path):
    (tmp_path / "mine.toml").write_text(GOOD_FILE, "utf-8-sig", newline="\r\n")
    assert pdev.Simulator(str(tmp_path / "mine.toml")).machine.link_bandwidth == 1e10
    with pytest.raises(errors.NotFoundError, match="a100, h100, h200"):
        pdev.Simulator("b200")


@pytest.mark.parametrize(
    "line",
    ["self = 1", "name = " + "[" * 5000, "link_latency = 1" + "0" * 400, "name = '\udcff'"],
    ids=["self", "deep", "huge", "not UTF-8"],
)
def test_an_absurd_machine_file_is_refused_by_name(tmp_path, line):
    text = f"flops=1e12\nmemory_bytes=1e10\nmemory_bandwidth=1e11\nlink_bandwidth=1e10\n{line}"
    (tmp_path / "odd.toml").write_text(text, errors="surrogateescape")
    with pytest.raises(errors.InvalidArgumentError, match=r"odd\.toml"):
        pdev.Simulator(tmp_path / "odd.toml")


def test_a_sustained_machine_is_slower_once():
    machine = pdev.Simulator("h200").machine
    rate = machine.flops["bfloat16"] * machine.sustained_share
    assert machine.sustained().sustained().flops["bfloat16"] == rate < machine.flops["bfloat16"]


def test_the_rates_of_ufuncs_survive_a_file(tmp_path):
    machine = dataclasses.replace(pdev.Simulator("a100").machine, ufuncs={"exp": {"float64": 1e8}})
    (tmp_path / "mine.toml").write_text(machines.to_toml(machine))
    assert pdev.Simulator(tmp_path / "mine.toml").machine == machine


@pytest.mark.parametrize(
    "figures, cause",
    [
        ({"fused_share": 70}, "fused_share must be a share, from 0.001 to 1"),
        ({"algorithms": "ncl"}, "Did you mean 'nccl'"),
        ({"ufuncs": {"tanh": 1e9}}, "a table of rates by dtype"),
        ({"ufuncs": {"tanhh": {}}}, "Did you mean 'tanh'"),
        ({"ufuncs": {"exp": {"float32": 3}}}, "ufuncs.exp.float32"),
        ({"switch_bandwidth": 300}, "switch_bandwidth must be"),
    ],
)
def test_a_senseless_figure_is_named(figures, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        simulated(1, **figures)
