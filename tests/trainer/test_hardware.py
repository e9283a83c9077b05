"""Cards that are named or detected, hardware that contradicts a job, and planning from a config alone."""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from pipetrain import load_config
from pipetrain.cli.main import main
from pipetrain.config.search import open_keys
from pipetrain.data.model_name import Location
from pipetrain.distributed import links
from pipetrain.distributed.devices import assign_ranks, resolve_mesh
from pipetrain.trainer.engine import TrainEngine
from pipetrain.trainer.hardware import check_card, resolve_hardware
from pipetrain.utils.errors import RefusedError
from tests import toys
from tests.gpus import on_gpu
from tests.support import Scenario, assert_equals_plain

CUDA = torch.device("cuda", 0)
# As torch reports them: the capability, the multiprocessors, both clocks in kHz, the bus in bits, and GiB.
CARDS = {
    "h100": ("NVIDIA H100 80GB HBM3", 9, 0, 132, 1980000, 2619000, 5120, 79.2),
    "a100_80": ("NVIDIA A100-SXM4-80GB", 8, 0, 108, 1410000, 1593000, 5120, 79.2),
    "a100_40": ("NVIDIA A100-SXM4-40GB", 8, 0, 108, 1410000, 1215000, 5120, 39.4),
    "l40s": ("NVIDIA L40S", 8, 9, 142, 2520000, 9001000, 384, 44.4),
    "rtx4090": ("NVIDIA GeForce RTX 4090", 8, 9, 128, 2520000, 10501000, 384, 23.5),
    "rtx3090": ("NVIDIA GeForce RTX 3090", 8, 6, 82, 1695000, 9751000, 384, 23.6),
}
_FIELDS = "name", "major", "minor", "multi_processor_count", "clock_rate", "memory_clock_rate", "memory_bus_width"


def with_card(name):
    card = SimpleNamespace(**dict(zip(_FIELDS, CARDS[name])), total_memory=CARDS[name][-1] * 2**30, uuid="0")
    return mock.patch.multiple(torch.cuda, get_device_properties=lambda _: card, device_count=lambda: 2)


@pytest.mark.parametrize("name", CARDS)
def test_a_detected_card_has_its_data_sheet_s_figures(name):
    named = resolve_hardware(load_config([f"hardware={name}"]), 2, torch.device("cpu"), None)
    with with_card(name), mock.patch.object(links, "between_gpus", return_value=12.0):
        found = resolve_hardware(load_config([f"hardware={name}", "hardware=local"]), 2, CUDA, None)
    for figure in ("tflops", "fp32_tflops", "memory_gb_per_s", "multiprocessors", "memory"):
        assert getattr(found, figure) == pytest.approx(getattr(named, figure), rel=0.09)
    assert (found.name, found.link_gb_per_s) == (CARDS[name][0], 12)


@pytest.mark.parametrize("present", CARDS)
def test_only_the_named_card_is_trained_on(present):
    for named in CARDS:
        hardware = load_config([f"hardware={named}"]).hardware
        with with_card(present):
            if named == present or (named, present) == ("a100_40", "a100_80"):
                check_card(hardware, CUDA)
            else:
                with pytest.raises(RefusedError, match=f"this machine has the {CARDS[present][0]}.*hardware=local"):
                    check_card(hardware, CUDA)


@pytest.mark.parametrize(
    ("nvlinks", "reaches", "gb_per_s"), [(18, {0, 2}, 450), (4, {0}, 32), (0, {0}, 32), (0, set(), 16)]
)
def test_links_are_what_nvml_reports(monkeypatch, nvlinks, reaches, gb_per_s):
    import pynvml

    def state(_, link):
        if link >= nvlinks:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return 1

    nvml = mock.create_autospec(pynvml, NVMLError=pynvml.NVMLError, NVML_NVLINK_MAX_LINKS=18, NVML_P2P_STATUS_OK=0)
    nvml.nvmlDeviceGetNvLinkState.side_effect = state
    nvml.nvmlDeviceGetP2PStatus.side_effect = lambda first, last, way: int(way not in reaches)
    nvml.nvmlDeviceGetMaxPcieLinkGeneration.return_value, nvml.nvmlDeviceGetCurrPcieLinkWidth.return_value = 4, 16
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    assert links.between_gpus(["GPU-0", "GPU-1"]) == gb_per_s


def test_a_link_that_nvml_does_not_tell_of_is_assumed_aloud():
    with with_card("h100"):  # the library finds no such card, and here no driver either
        found = resolve_hardware(load_config(), 2, CUDA, None)
    assert found.notes == ("hardware.link_gb_per_s is not known, so the plan takes it to be 32.",)


def test_the_network_is_the_sum_of_the_active_ports(tmp_path, monkeypatch):
    for name, state in {"mlx5_0": "4: ACTIVE", "mlx5_1": "4: ACTIVE", "mlx5_2": "1: DOWN"}.items():
        (port := tmp_path / name / "ports" / "1").mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
        (port / "rate").write_text("200 Gb/sec (4X HDR)\n")
    monkeypatch.setattr(links, "_INFINIBAND", tmp_path)
    hardware = resolve_hardware(load_config(["launch.nodes=2"]), 8, torch.device("cpu"), None)
    assert (hardware.devices_per_node, hardware.network_gb_per_s) == (4, 12.5)


@pytest.mark.parametrize("device", [on_gpu(name="gpu")])
def test_a_search_on_a_real_card_detects_it_and_equals_plain(tmp_path, device):
    settings = *device, "launch.backend=gloo", "mesh=search", "mesh.pp=auto", "hardware.devices=2"
    job = Scenario(toys.llama, toys.tokens())
    found = job.launch(tmp_path / "a", *settings, task=lambda *given: TrainEngine(*given).plan.hardware)
    assert found.name != "GPU" and 5 < found.tflops < 5000 and 100 < found.memory_gb_per_s < 20000
    assert_equals_plain(tmp_path / "b", toys.llama, toys.tokens(), *settings)


def test_a_card_of_the_user_s_is_one_file(tmp_path):
    (tmp_path / "hardware").mkdir()
    figures = "gpu: A10\ndevice_memory_gib: 22\ntflops: 125\nmemory_gb_per_s: 600\n"
    (card := tmp_path / "hardware" / "a10.yaml").write_text(figures)
    with pytest.raises(RefusedError, match=r"not set: hardware.link_gb_per_s.*a10.yaml, line 1"):
        load_config(["hardware=a10"], tmp_path)
    card.write_text(f"{figures}link_gb_per_s: 32\n")
    found = resolve_hardware(load_config(["hardware=a10"], tmp_path), 16, torch.device("cpu"), None)
    assert (found.name, found.tflops, found.memory, found.nodes) == ("A10", 125, 20 * 2**30, 2)


@pytest.mark.parametrize(
    ("settings", "mesh"),
    [
        ("hardware.devices=8 mesh.dp=2", (4, 2, 1)),
        ("hardware.devices=8 mesh.pp=2", (2, 1, 1)),
        ("hardware.devices=8 mesh=search mesh.pp=2", (2, 4, 1)),
        ("hardware.devices_per_node=4 launch.nodes=2 mesh=search mesh.tp=2", (4, 1, 2)),
        ("mesh=search", (2, 1, 1)),
        ("mesh=search mesh.dp=2", (1, 2, 1)),
    ],
)
def test_the_ranks_follow_from_the_hardware(settings, mesh):
    assert tuple(resolve_mesh(load_config(settings.split())).axes.values()) == mesh


@pytest.mark.parametrize(
    ("settings", "ranks", "cause"),
    [
        ("hardware.devices=4 mesh.pp=4 mesh.dp=2", 0, "is 8 ranks, but hardware.devices is 4"),
        ("hardware.devices=8 mesh=search mesh.dp=3", 0, "all 8 devices, which mesh.dp=3 does not divide"),
        ("hardware.devices=8 hardware.devices_per_node=2 mesh.tp=4", 0, "would span nodes"),
        ("hardware.devices=6 hardware.devices_per_node=4", 0, "do not fill nodes"),
        ("hardware.devices=8 hardware.devices_per_node=8 launch.nodes=2", 0, "are 4 on each"),
        ("hardware.devices=8 hardware.devices_per_node=4", 0, "8 ranks would run on this machine"),
        ("hardware.devices=8 mesh=search", 4, "the launcher started 4 ranks"),
        ("hardware.devices=100000", 0, "the limit of 65536"),
    ],
)
def test_contradictions_are_refused(monkeypatch, settings, ranks, cause):
    for name, value in {"RANK": 0, "WORLD_SIZE": ranks, "MASTER_ADDR": "localhost", "MASTER_PORT": 1}.items():
        if ranks:
            monkeypatch.setenv(name, str(value))
    with pytest.raises(RefusedError, match=cause):
        assign_ranks(config := load_config(settings.split()), resolve_mesh(config))


@pytest.mark.parametrize(
    ("sizes", "key"),
    [
        ({"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}, "train.batch_size"),
        ({"train_batch_size": 8}, "train.microbatch_size"),
    ],
)
def test_deepspeed_sizes_that_follow_from_the_replicas_are_not_left_to_a_search(tmp_path, sizes, key):
    (tmp_path / "ds.json").write_text(json.dumps(sizes))
    settings = ["mesh=search", f"deepspeed.config={tmp_path}/ds.json"]
    with pytest.raises(RefusedError, match=f"{key} would follow from it and from mesh.dp"):
        load_config(settings)
    for more in (f"{key}={8 if key == 'train.batch_size' else 4}", "mesh.dp=2"):
        train = load_config([*settings, more]).train
        assert (train.batch_size, train.microbatch_size) == (16 if (more, len(sizes)) == ("mesh.dp=2", 2) else 8, 4)


def test_a_key_that_a_program_sets_after_loading_is_fixed():
    config = load_config(["mesh=search"])
    config.mesh.tp, config.mesh.pp = 2, 1
    assert open_keys(config)[:2] == ["mesh.dp", "mesh.zero"]


def test_a_plan_says_where_its_mesh_does_not_match_the_nodes():
    def notes(ranks, *settings):
        return resolve_hardware(load_config(["hardware=h100", *settings]), ranks, torch.device("cpu"), None).notes

    assert notes(6, "hardware.devices=8") == ("The mesh uses only 6 of hardware.devices=8.",)
    assert notes(16, "mesh.tp=16") == ("mesh.tp=16 spans nodes of 8, which training refuses.",)
    assert notes(12, "mesh.tp=3") == ()


def test_the_keys_to_search_are_those_that_no_file_or_argument_sets(tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 2}}')
    (tmp_path / "r.yaml").write_text(f"mesh: {{kind: search, tp: 2, dp: 1}}\ndeepspeed: {{config: {tmp_path}/ds.json}}")
    config = load_config([f"recipe={tmp_path}/r.yaml", "pipeline.recompute=none", "~mesh.dp"])
    assert config.mesh.search == ["mesh.pp", "mesh.dp", "pipeline.schedule", "pipeline.chunks"]
    (tmp_path / "r.yaml").write_text(
        "mesh: {search: [mesh.dp, mesh.zero], pp: 1, dp: 1, zero: 0}"
    )  # as a run records it
    assert load_config([f"recipe={tmp_path}/r.yaml", "mesh.zero=1"]).mesh.search == ["mesh.dp"]


@pytest.mark.parametrize("task", ["causal_lm", "text_classification"])
def test_a_plan_needs_only_a_model_s_config_and_a_length(tmp_path, monkeypatch, capsys, task):
    model, fetch = toys.llama(), Location.fetch
    model.config.save_pretrained(tmp_path / "model")

    def without_downloads(location, key, file, *, download=True):
        assert not download or file.endswith("config.json")
        return fetch(location, key, file, download=download)

    monkeypatch.setattr(Location, "fetch", without_downloads)
    settings = [f"model.name={tmp_path}/model", f"model.task={task}", "hardware=h100", f"hydra.run.dir={tmp_path}/out"]
    assert main(["plan", *settings]) == 2 and "data.seq_len is enough" in capsys.readouterr().err
    assert main(["plan", *settings, "data.seq_len=100"]) == 0
    run = json.loads((tmp_path / "out" / "plan.json").read_text())["run"]
    body = sum(weight.nbytes for weight in model.model.parameters())
    assert (run["tokens"], run["steps"]) == (1600, None) and 3 * body < run["checkpoint_bytes"] < 3.3 * body
    assert main([*settings, "data.seq_len=100"]) == 2 and "needs files" in capsys.readouterr().err


@pytest.mark.parametrize("settings", [("optim=adamw",), ("optim=adamw", "amp=bf16", "amp.level=O2", "mesh.dp=2")])
def test_a_run_s_folder_is_as_large_as_its_plan_says(tmp_path, settings):
    job = Scenario(lambda: toys.TinyLM(width=256, tied=True), toys.tokens())
    job.launch(tmp_path, *settings, "checkpoint.every=1")
    run = json.loads((tmp_path / "plan.json").read_text())["run"]
    sizes = [
        sum(at.stat().st_size for at in path.rglob("*") if at.is_file())
        for path in (tmp_path / "checkpoints/step_2", tmp_path)
    ]
    assert sizes == pytest.approx([run["checkpoint_bytes"], run["disk_bytes"]], rel=0.02)
