import ast
import subprocess
import sys
from pathlib import Path

import pipetrain

PACKAGE = Path(pipetrain.__file__).parent


def imports(file):
    """Every dotted name that the file imports, inside functions too."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import, which these rules cannot follow"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def loaded_by(code, cwd):
    script = f"import sys; sys.path.insert(0, {str(PACKAGE.parent)!r}); {code}; print(); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], cwd=cwd, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


def test_planning_values_config_and_commands_need_no_torch(tmp_path):
    names = ["ir.mesh", "ir.plan", "optim.rate_curves", "report.plan_view"]
    names += ["cli.main", "cli.dispatch", "cli.sweep.sweeper", "cli.simulate"]
    names += [f"{part}.{file.stem}" for part in ("schedule", "config") for file in (PACKAGE / part).glob("[a-z]*.py")]
    code = "; ".join(f"import pipetrain.{name}" for name in names)
    code += "; assert pipetrain.cli.main.main(['simulate']) == 0"
    assert not loaded_by(code, tmp_path) & {"torch", "transformers", "deepspeed"}


def test_help_imports_nothing_heavy(tmp_path):
    loaded = loaded_by("from pipetrain.cli.main import main; main(['--help'])", tmp_path)
    assert "pipetrain.cli" in loaded and not loaded & {"torch", "hydra", "rich", "numpy"}


def test_private_torch_imports_live_in_one_package():
    def is_private(name):
        return name.startswith("torch.") and any(part[0] == "_" and part[1:2] != "_" for part in name.split("."))

    folders = {file.parent for file in PACKAGE.rglob("*.py") if any(map(is_private, imports(file)))}
    assert folders == {PACKAGE / "utils" / "torch_private"}


def test_private_hydra_imports_live_in_one_module():
    files = [file for file in PACKAGE.rglob("*.py") if any(name.startswith("hydra._") for name in imports(file))]
    assert [file.name for file in files] == ["hydra_private.py"]


def test_the_public_names():
    assert all(getattr(pipetrain, name) for name in pipetrain.__all__)
    assert not hasattr(pipetrain, "nothing")
