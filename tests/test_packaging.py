"""Installs the package as a user would, but borrows this environment's dependencies to stay quick."""

import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[1]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def install_and_run_demo(requirement, folder):
    home = folder / "venv"
    venv.create(home, symlinks=os.name != "nt")
    scripts = home / ("Scripts" if os.name == "nt" else "bin")
    python = scripts / "python"
    run(sys.executable, "-m", "pip", "--python", home, "install", "--no-deps", requirement, cwd=folder)
    # Only now, or pip would find the dither that this environment already has.
    packages = run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=folder)
    Path(packages, "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    location = run(python, "-c", "import dither; print(dither.__file__)", cwd=folder)
    assert Path(location).resolve().is_relative_to(home.resolve())
    assert "accuracy" in run(scripts / "dither", "demo", cwd=folder)
    assert (folder / "dither-demo" / "demo.png").read_bytes().startswith(b"\x89PNG")
    assert "<img" in (folder / "dither-demo" / "report.html").read_text("utf-8")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT, cwd=folder)
    (path,) = folder.glob("*.whl")
    return path


def test_the_wheel_holds_the_source_its_data_files_and_the_licence(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    source = {path.relative_to(ROOT / "src").as_posix() for path in (ROOT / "src" / "dither").rglob("*.py")}
    data = {"dither/py.typed", "dither/_study/report/page.html"}
    assert {name for name in names if ".dist-info/" not in name} == source | data
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)


def test_the_wheel_installs_and_runs_the_demo(wheel, tmp_path):
    install_and_run_demo(wheel, tmp_path)


@pytest.mark.skipif(not ((ROOT / ".git").exists() and shutil.which("git")), reason="needs a git checkout")
def test_a_git_url_installs_and_runs_the_demo(tmp_path):
    """This installs the last commit, not the working tree."""
    install_and_run_demo(f"git+{ROOT.as_uri()}", tmp_path)
