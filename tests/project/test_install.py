"""The package as a user gets it: in a new virtual environment, away from the checkout."""

import configparser
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support import unavailable

from primdispatch.host.isa import host_isas

ROOT = Path(__file__).resolve().parents[2]
PROBLEM = "ic64ih56oc64kh3ph1"
CONVOLVE = """
import importlib.util, sys
import numpy as np, primdispatch as pdx

assert pdx.__file__.startswith(sys.prefix), pdx.__file__
x = np.ones((1, 28, 28, 32), "float32")
plan = pdx.plan_conv(x, np.ones((32, 32, 3, 3), "float32"), layout="nhwc")
np.testing.assert_allclose(plan(x), np.full((1, 26, 26, 32), 32 * 9), rtol=1e-4)
print(plan.impl.split(":")[1], importlib.util.find_spec("llvmlite") is not None)
"""


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(requirement, folder):
    """Make a virtual environment, and give the folder of its programs."""
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    programs = folder / "venv" / ("Scripts" if os.name == "nt" else "bin")
    pip = (sys.executable, "-m", "pip", "--python", folder / "venv")
    run(*pip, "install", "--no-compile", requirement, cwd=folder)
    return programs


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of the work tree as it is now, without what git ignores."""
    if not shutil.which("git") or not (ROOT / ".git").exists():
        unavailable("this needs git, and a clone of the project")
    copy = tmp_path_factory.mktemp("repository")
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", *author, "commit", "--no-gpg-sign", "-m", "Copy the work tree", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", repository, cwd=folder)
    (path,) = folder.glob("*.whl")
    return path


@pytest.mark.install
def test_wheel_holds_every_module_the_type_marker_and_the_licence(wheel, repository):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    modules = {
        p.relative_to(repository).as_posix() for p in repository.glob("primdispatch/**/*.py")
    }
    assert {name for name in names if name.endswith(".py")} == modules
    assert "primdispatch/py.typed" in names
    assert any(name.endswith("/LICENSE") for name in names)


@pytest.mark.install
def test_wheel_with_no_extra_runs_on_numpy(wheel, tmp_path):
    programs = install(wheel, tmp_path)
    assert run(programs / "python", "-c", CONVOLVE, cwd=tmp_path).split() == ["numpy", "False"]
    report = run(programs / "primdispatch", "explain", PROBLEM, cwd=tmp_path)
    assert "reference:numpy" in report
    assert "[jit]" in report


@pytest.mark.install
def test_git_url_with_jit_runs_generated_code(repository, tmp_path):
    programs = install(f"primdispatch[jit] @ git+{repository.as_uri()}", tmp_path)
    executor = host_isas()[0].name if host_isas() else "numpy"
    assert run(programs / "python", "-c", CONVOLVE, cwd=tmp_path).split() == [executor, "True"]
    assert f":{executor}" in run(programs / "primdispatch", "explain", PROBLEM, cwd=tmp_path)


def read_ini(name):
    parser = configparser.ConfigParser(interpolation=None)
    parser.read(ROOT / name)
    return parser


def required(*extras, **machine):
    """The versions that setup.cfg allows of each package, by default on Linux."""
    setup, machine = read_ini("setup.cfg"), {"sys_platform": "linux"} | machine
    lists = [
        setup["options"]["install_requires"],
        *map(setup["options.extras_require"].get, extras),
    ]
    listed = map(Requirement, filter(None, "\n".join(lists).splitlines()))
    return {r.name: r.specifier for r in listed if not r.marker or r.marker.evaluate(machine)}


def test_the_oldest_environment_pins_the_declared_lower_bounds():
    bounds = {
        f"{name}{bound}".replace(">=", "==") for name, bound in required("jit", "plot").items()
    }
    assert set(read_ini("tox.ini")["testenv:oldest"]["deps"].split()) == bounds


def test_the_cuda_extra_brings_nvrtc_and_allows_the_triton_of_each_pytorch():
    allowed = required("cuda")
    assert "nvidia-cuda-nvrtc" in allowed
    assert list(allowed["triton"].filter(["3.7.1", "3.8.0"])) == ["3.7.1", "3.8.0"]


@pytest.mark.parametrize(
    ("machine", "python", "newest"),
    [("x86_64", "3.13", "0.45.1"), ("x86_64", "3.14", None), ("arm64", "3.14", "0.50.0")],
)
def test_a_mac_gets_an_llvmlite_that_has_a_wheel(machine, python, newest):
    mac = {"sys_platform": "darwin", "platform_machine": machine, "python_version": python}
    allowed = required("jit", **mac).get("llvmlite")
    assert (allowed and max(allowed.filter(["0.45.1", "0.46.0", "0.50.0"]))) == newest
