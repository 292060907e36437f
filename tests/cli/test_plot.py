"""`--plot` writes a whole file, or leaves the old one."""

import sys

import numpy as np
import pytest
from support.processes import run_python

from primdispatch.cli.main import main

LAYER = "mb1ic16ih12oc16kh3ph1"
posix = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and signals")
pytestmark = pytest.mark.usefixtures("quick", "empty_cache")


def test_plot(tmp_path):
    image = pytest.importorskip("matplotlib.image")
    path = tmp_path / "times.png"
    assert main(["bench", LAYER + "n$^$", "mb0ic3ih8oc4kh3", f"--plot={path}"]) == 0
    assert np.ptp(image.imread(path)) > 0


@posix
def test_a_plot_that_fails_while_it_is_written_leaves_the_old_file(tmp_path):
    pytest.importorskip("matplotlib")
    (path := tmp_path / "times.svg").write_text("old")
    printed = run_python(f"""
        import resource, sys, matplotlib.figure
        from primdispatch.cli.main import main
        sys.dont_write_bytecode = True  # Python would keep the cut files
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        print(main(["check", "{LAYER}", "--impl=reference", "--max-isa=numpy", "--plot={path}"]))
    """)
    assert (printed.split()[-1], path.read_text()) == ("2", "old")
    assert [file.name for file in tmp_path.iterdir() if file.name != "cache"] == ["times.svg"]


@posix
@pytest.mark.parametrize("exists", [False, True])
def test_a_plot_goes_through_a_link_and_keeps_the_files_mode(tmp_path, exists):
    pytest.importorskip("matplotlib")
    link, target = tmp_path / "latest.svg", tmp_path / "times.svg"
    link.symlink_to(target)
    target.touch(0o600 if exists else 0o666)
    mode = target.stat().st_mode
    if not exists:
        target.unlink()
    assert main(["check", LAYER, "--impl=reference", f"--plot={link}"]) == 0
    assert (link.is_symlink(), target.stat().st_mode) == (True, mode)
    assert "</svg>" in target.read_text()


@pytest.mark.parametrize("file", ["missing/times.png", "times.txt", "no-matplotlib.png"])
def test_a_plot_that_cannot_be_made_stops_before_any_work(tmp_path, capsys, monkeypatch, file):
    if file.startswith("no-"):
        monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["bench", LAYER, f"--plot={tmp_path / file}"]) == 2
    out, err = capsys.readouterr()
    assert not out
    assert "--plot" in err
    assert not list(tmp_path.iterdir())
