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
