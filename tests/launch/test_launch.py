import gc
import json
import os
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from pipetrain.launch import fork_server, launch
from pipetrain.launch.rank import running_module
from pipetrain.utils.errors import RefusedError
from tests.launch.program import MODULE, ROOT, make_config, total, wait_for

linux = pytest.mark.skipif(sys.platform != "linux", reason="tuned for Linux only")


def on_every_rank(task, run_dir, **settings):
    def gather(config, world):
        results = [None] * world.mesh.size()
        dist.all_gather_object(results, task(world), group=world.control)
        return results

    return launch(gather, make_config(**settings), run_dir)


def test_ranks_are_processes_with_their_place_in_the_mesh(tmp_path):
    def task(world):
        groups = [world.new_group(ranks) for ranks in world.mesh.groups("dp", "tp")]
        value = torch.tensor([world.rank])
        dist.all_reduce(value, group=groups[world.coordinate["pp"]])
        return (
            os.getpid(),
            tuple(world.coordinate.values()),
            value.item(),
            (world.run_dir, world.local_size, world.restarts),
        )

    pids, coordinates, sums, rest = zip(*on_every_rank(task, tmp_path, pp=2, dp=2))
    assert len({*pids, os.getpid()}) == 5
    assert coordinates == ((0, 0, 0), (0, 1, 0), (1, 0, 0), (1, 1, 0))
    assert sums == (1, 1, 5, 5)
    assert set(rest) == {(tmp_path, 4, 0)}
    assert not any(map(psutil.pid_exists, pids))


def test_one_rank_has_a_process_group_and_may_return_much(tmp_path):
    result = launch(lambda config, world: torch.full((1 << 20,), dist.get_world_size()), make_config(pp=1), tmp_path)
    assert torch.equal(result, torch.full((1 << 20,), 1))


def test_a_later_launch_reuses_the_server_with_the_present_surroundings(tmp_path, monkeypatch, capfd):
    def task(config, world):
        import beside_the_recipe

        print("printed", beside_the_recipe.NAME)
        return psutil.Process().parent().ppid(), (beside_the_recipe.NAME, os.environ.get("LAUNCH_TEST"), Path.cwd())

    servers = set()
    for name, variable in [("a", "set"), ("b", None)]:
        folder = tmp_path / name
        folder.mkdir()
        (folder / "beside_the_recipe.py").write_text(f"NAME = {name!r}")
        monkeypatch.chdir(folder)
        monkeypatch.setenv("LAUNCH_TEST", variable) if variable else monkeypatch.delenv("LAUNCH_TEST")
        config = make_config(pp=1)
        config.import_paths = [str(folder)]
        forked_by, seen = launch(task, config, tmp_path)
        servers.add(forked_by)
        assert seen == (name, variable, folder)
        assert capfd.readouterr() == (f"printed {name}\n", "")
    assert len(servers) == 1


@pytest.fixture
def own_servers(monkeypatch):
    """Keeps a test from using or evicting the server that the others share."""
    monkeypatch.setattr(fork_server, "_idle", idle := [])
    yield
    for each in idle:
        each.stop()


def test_the_last_server_used_is_used_again_while_the_environment_suits_it(own_servers, monkeypatch):
    def borrowed():
        with fork_server.borrow() as found:
            return found

    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)
    with fork_server.borrow() as last, fork_server.borrow() as other:
        assert last is not other
    assert [borrowed(), borrowed()] == [last, last]
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "another-compiler")
        assert borrowed() not in (last, other)
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # as planning does, and every server
    assert borrowed() is last


def test_library_modules_that_ranks_import_are_preloaded_next_time(tmp_path):
    def task(config, world):
        preloaded = "torch.utils.bundled_inputs" in sys.modules
        __import__("torch.utils.bundled_inputs")
        return preloaded

    assert [launch(task, make_config(pp=1), tmp_path) for _ in range(2)] == [False, not torch.cuda.device_count()]


def test_one_machine_listens_on_loopback_only(tmp_path):
    def task(world):
        processes = [psutil.Process(), psutil.Process().parent()]
        return [[link.laddr.ip for link in p.net_connections() if link.status == "LISTEN"] for p in processes]

    for rank, agent in on_every_rank(task, tmp_path):
        assert set(rank) == set(agent) == {"127.0.0.1"}


def test_the_store_holds_no_pickle_and_nothing_is_left_in_the_temporary_folder(tmp_path, monkeypatch):
    def task(config, world):
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        return {key: store.get(key) for key in store.list_keys() if "/ranks/" not in key}  # gloo's addresses aside

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    stored = launch(task, make_config(), tmp_path)
    assert any("elastic" in key for key in stored) and any("watchdog" in key for key in stored)
    for value in stored.values():
        json.loads(value)
    assert [path for path in tmp_path.iterdir() if "torchinductor" not in path.name] == []


def test_gpus_that_nvml_cannot_count_are_counted_in_another_process(tmp_path):
    def task(config, world):
        os.environ["CUDA_VISIBLE_DEVICES"] = "MIG-first,MIG-second"
        torch.cuda._is_compiled = lambda: True
        torch._C._cuda_getDeviceCount = lambda: (tmp_path / f"initialised_by_{os.getpid()}").touch() or 2
        return os.getpid(), torch.cuda.device_count(), torch.cuda.is_available()

    process, *answers = launch(task, make_config(pp=1), tmp_path)  # a rank counts as the server that forked it does
    [initialised] = tmp_path.iterdir()
    assert answers == [2, True] and initialised.name != f"initialised_by_{process}"


def test_launches_side_by_side_do_not_clash(tmp_path):
    def task(config, world):
        (tmp_path / str(world.mesh.size("pp"))).touch()
        wait_for(lambda: (tmp_path / "2").exists() and (tmp_path / "3").exists())
        return total(world, world.rank)

    # With the shared server held, both get new ones, and the shared one is again the last used.
    with fork_server.borrow(), ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda pp: launch(task, make_config(pp=pp), tmp_path), [2, 3])) == [1, 3]


def test_launching_works_in_a_joblib_worker_and_imports_no_torch(tmp_path):
    pytest.importorskip("joblib")
    code = f"""
import joblib, sys
from {MODULE} import launch, make_config
def job():
    return launch("{MODULE}.describe", make_config(), {str(tmp_path)!r})["sum"], "torch" in sys.modules
print(joblib.Parallel(2)([joblib.delayed(job)()]))
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.stdout == "[(1, False)]\n", done.stderr


def test_a_mesh_past_the_limit_is_refused(tmp_path):
    with pytest.raises(RefusedError, match=r"mesh\.pp=1000 .* the limit is 128"):
        launch(f"{MODULE}.describe", make_config(pp=1000), tmp_path)


@linux
def test_freed_memory_is_reused_without_page_faults(tmp_path):
    def task(world):
        faults = []
        for _ in range(12):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            torch.ones(40 << 20, dtype=torch.uint8)
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
        return faults

    [faults] = on_every_rank(task, tmp_path, pp=1)
    assert min(faults) < 10  # the heap that the rank inherits decides which round is the first to reuse


@linux
def test_ranks_share_the_cores_and_only_gloo_threads_are_batch(tmp_path):
    def task(world):
        threads = {int(path.name): (path / "comm").read_text() for path in Path("/proc/self/task").iterdir()}
        gloo = {os.sched_getscheduler(thread) for thread, name in threads.items() if "gloo" in name}
        return torch.get_num_threads(), os.sched_getscheduler(0), gloo

    for threads, own, gloo in on_every_rank(task, tmp_path):
        assert threads <= max(1, len(os.sched_getaffinity(0)) // 2)
        assert (own, gloo) == (os.sched_getscheduler(0), {os.SCHED_BATCH})


def test_looking_at_a_ranks_stack_survives_a_collection(tmp_path):
    def look(world):
        for threshold in range(1, 40):
            gc.set_threshold(threshold)
            for _ in range(50):
                gc.collect(0)
                garbage = [threading.local()]  # whose finalizer takes the lock that `_current_frames` holds
                garbage.append(garbage)
                del garbage
                found = running_module(threading.get_ident())
        return found, gc.isenabled()

    assert on_every_rank(look, tmp_path)[0] == (running_module.__module__, True)


def test_no_rank_dials_the_store_until_all_are_forked(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_FOR_A_SERVER_OF_ITS_OWN", "1")
    config, preload = make_config(), ["tests.launch.slow_forks"]
    seen, ranks = launch(
        lambda _, world: (os.environ["RANKS_AT_DIALLING"], world.mesh.size()), config, tmp_path, preload
    )
    assert int(seen) == ranks > 1
