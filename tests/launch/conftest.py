import socket

import pytest

from tests.launch.program import Program


@pytest.fixture
def start(tmp_path):
    programs = []

    def start(*tasks, run_dir=tmp_path, **settings):
        programs.append(Program(run_dir, *tasks, **settings))
        return programs[-1]

    yield start
    for program in programs:
        program.stop()


@pytest.fixture
def port():
    """Bound but not listening: the system gives it to nobody else, yet a server that names it may listen there."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
