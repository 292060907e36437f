"""What the tests of the command line share."""

import json

import attrs
import pytest

from primdispatch.cli import bench, comparison
from primdispatch.cli.main import main
from primdispatch.tuning import peak, timing


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIMDISPATCH_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def quick(monkeypatch):
    """Entries run once each, and the machine's peak is not measured."""
    monkeypatch.setattr(timing, "sleep", lambda seconds: None)
    monkeypatch.setattr(comparison, "peak_for", lambda *_: peak.Peak(1e11, "a guess", 1))
    for command, effort in bench._EFFORTS.items():
        monkeypatch.setitem(bench._EFFORTS, command, attrs.evolve(effort, turn_seconds=0))


@pytest.fixture
def run_json(capsys):
    def run(*words, status=0):
        assert main([*words, "--json"]) == status
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return run
