"""The command line. Entries really run, but no test looks at how long they take."""

import json
import math
import os
import signal
import subprocess
import sys

import attrs
import numpy as np
import pytest

import primdispatch as pdx
from primdispatch.cli import bench, comparison, explain, peak
from primdispatch.cli.main import main
from primdispatch.cli.post_ops import parse_post_ops
from primdispatch.desc.post_ops import BINARY_OPS, ELTWISE_DEFAULTS
from primdispatch.dispatch import timing
from primdispatch.dispatch.workload import Workload
from primdispatch.host.store import KERNELS, TUNING

LAYER = "mb1ic16ih12oc16kh3ph1"
COMMAND = [sys.executable, "-m", "primdispatch"]
posix = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and signals")


@pytest.fixture(autouse=True)
def quick(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIMDISPATCH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(timing, "sleep", lambda seconds: None)
    monkeypatch.setattr(comparison, "peak_for", lambda p, attr: peak.Peak(1e11, "a guess", 1))
    for command, effort in bench._EFFORTS.items():
        monkeypatch.setitem(bench._EFFORTS, command, attrs.evolve(effort, turn_seconds=0))


@pytest.fixture
def run_json(capsys):
    def run(*words, status=0):
        assert main([*words, "--json"]) == status
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return run


def test_version_and_help():
    for flag, text in (("--version", pdx.__version__), ("--help", "explain")):
        assert text in subprocess.check_output([*COMMAND, flag], text=True)


def test_explain_prints_the_librarys_report(capsys):
    assert main(["explain", LAYER, "--tag", "nhwc", "--heuristics=acl", "--threads=32"]) == 0
    report = pdx.explain(pdx.ConvDesc.parse(LAYER, "nhwc"), pdx.Attr(heuristics="acl", threads=32))
    assert capsys.readouterr().out == f"{report}\n"


def test_flags_reach_every_problem(run_json):
    flags = "--dt=f16:f16:f32 --tag=nhwc --dtag=nchw --wtag=oihw --mb=3 --dir=fwd_b --alg=DIRECT"
    found = run_json("explain", 'ic4iw9oc4kw3n"one"', *flags.split(), "g2ic4ih9oc4kh3")["problems"]
    assert [problem["name"] for problem in found] == ["one", ""]
    first, second = (problem["normalised"] for problem in found)
    assert (first["src"], first["dst"]) == ("f16 3x4x9 nwc", "f32 3x4x7 ncw")
    assert (second["fused"], second["src"]) == ("bias", "f16 3x4x9x9 nhwc")
    assert "algorithm direct" in second["dispatch"]


def test_post_ops_have_benchdnns_meanings():
    text = "sum:0.5+swish:1e+0+hardswish+leaky_relu+add:f32:per_oc+mul:s8:13+prelu"
    assert parse_post_ops(text, pdx.MemoryDesc((2, 3, 4, 5))) == [
        pdx.Sum(0.5),
        pdx.Eltwise("silu"),
        pdx.Eltwise("hardswish", 0, 0),
        pdx.Eltwise("leaky_relu"),
        pdx.Binary("add", (1, 3, 1, 1), "f32"),
        pdx.Binary("mul", (2, 1, 4, 5), "s8"),
        pdx.Binary("prelu", (1, 1, 1, 1)),
    ]


@pytest.mark.parametrize("command", ["explain", "check", "bench", "tune"])
@pytest.mark.parametrize(
    "bad",
    [
        "ic3",
        "x" * 5000,
        "ic3\nih",
        "mb9999ic9999ih9999oc9999kh3",
        "--nonsense",
        "--dt=f32:f32",
        "--tag=nhw",
        "--alg=fast",
        "--dir=up",
        "--mb=-1",
        "--threads=0",
        "--threads=" + "x" * 5000,
        "--impl=winograt",
        "--skip=reference,nobody",
        "--max-scratch=much",
        "--attr-post-ops=relu:x",
        "--attr-post-ops=relu+",
        "--attr-post-ops=add:f32:99",
        "--attr-post-ops=sum:1:0.5",
    ],
    ids=lambda bad: bad[:30],
)
def test_bad_input_is_one_short_line_before_any_output(capsys, command, bad):
    assert main([command, LAYER, bad]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert len(err) < 450


@pytest.mark.parametrize("command", ["check", "bench", "tune"])
def test_a_problem_too_big_for_memory(capsys, command):
    assert main([command, LAYER, "mb999ic999ih9999oc999kh3"]) == 2
    out, err = capsys.readouterr()
    assert not out
    assert "memory" in err


@posix
def test_a_limit_on_the_address_space_counts():
    words = ["sh", "-c", 'ulimit -v 3000000; exec "$@"', "sh", *COMMAND, "bench"]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [*words, LAYER, "mb8ic64ih1024oc64kh3"], capture_output=True, text=True, env=environment
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


@pytest.mark.parametrize("command", ["explain", "check", "bench", "tune"])
def test_no_implementation_is_status_1(run_json, capsys, command):
    words = (command, LAYER, "--impl=pointwise")
    assert run_json(*words, status=1)["problems"][0]["chosen"] is None
    assert main(words) == 1
    assert "no implementation" in capsys.readouterr().out


@pytest.mark.parametrize(
    "words",
    [
        f"{LAYER} --dir=FWD_B",
        f"{LAYER} --tag=nchw --one-call",
        f"{LAYER} --dt=f64 --dir=FWD_B",
        f"{LAYER} --dt=bf16 --attr-post-ops=sum+relu",
        "mb2ic5ih9oc11kh3 --stag=nChw8c --dtag=nChw4c --wtag=OIhw4i4o --attr-post-ops=sum:2",
        "g2ic4oc6_id5kd2dd1_ih6kh3sh2ph2_iw7kw1 --stag=nchw --max-scratch=64K",
        "ic17oc17_iw8ow4kw1pw0sw2 --attr-post-ops=add:f32:per_tensor+div:s8:per_oc+mul:f16:5",
        "mb1ic3ih100oc4kh3ph5",
        "mb0ic3ih8oc4kh3",
    ],
)
def test_check_runs_every_entry_that_can(run_json, words):
    (verdicts,) = (p["verdicts"] for p in run_json("explain", *words.split())["problems"])
    able = [v["impl"] for v in verdicts if all(r["kind"] == "heuristic" for r in v["reasons"])]
    (found,) = run_json("check", *words.split())["problems"]
    assert [row["impl"] for row in found["entries"] if row["correct"]] == able * bool(
        found["flops"]
    )


@pytest.mark.parametrize("name", [*ELTWISE_DEFAULTS, *BINARY_OPS])
def test_the_oracle_knows_every_post_op(run_json, name):
    values = ":0.25:0.5"[: (0, 5, 9)[len(ELTWISE_DEFAULTS.get(name, ()))]]
    assert run_json("check", LAYER, "--impl=reference", f"--post-ops={name}{values}")["passed"]


@pytest.mark.parametrize(
    ("fault", "post_ops"), [("corner", ""), ("unwritten", ""), ("unwritten", "sum")]
)
def test_one_bad_pixel_of_a_large_result_is_caught(run_json, capsys, monkeypatch, fault, post_ops):
    sound = Workload.contender

    def faulty(workload, candidate):
        contender = sound(workload, candidate)

        def call():
            before = workload.dst[0, 0, 123, 77].copy()
            contender.call()
            if fault == "corner":
                workload.dst[0, 0, -1, -1] = 0
            else:
                workload.dst[0, 0, 123, 77] = before

        return attrs.evolve(contender, call=call)

    monkeypatch.setattr(Workload, "contender", faulty)
    words = ("check", "mb1ic2ih400oc4kh3", "--impl=im2col_gemm:numpy", f"--post-ops={post_ops}")
    assert run_json(*words, status=1)["problems"][0]["entries"][0]["correct"] is False
    assert main(words) == 1
    assert "WRONG" in capsys.readouterr().out


def test_bench_ends_with_the_choices_over_the_best(run_json, capsys, monkeypatch):
    race = timing.race

    def scripted(*args):
        return {name: 1.0 if name == "reference:numpy" else 3.0 for name in race(*args)}

    monkeypatch.setattr(timing, "race", scripted)
    words = ("bench", LAYER, "mb1ic32ih12oc32kh1", "--max-isa=numpy")
    found = run_json(*words)
    assert found["total"] == {"problems": 2, "chosen_seconds": 6, "best_seconds": 2, "ratio": 3}
    (row,) = (row for row in found["problems"][0]["entries"] if row["chosen"])
    assert row["gflops"] == pytest.approx(found["problems"][0]["flops"] / 3e9)
    assert row["peak_share"] == pytest.approx(row["gflops"] / 100)
    assert main(words) == 0
    out, err = capsys.readouterr()
    assert out.endswith("= 3.000\n")
    assert f"* {row['impl']}" in out
    assert out.isascii()
    assert not err


def test_a_hopeless_entry_is_shown_as_not_run(run_json, monkeypatch):
    monkeypatch.setattr(timing, "is_worth_timing", lambda *_: False)
    for row in run_json("bench", LAYER)["problems"][0]["entries"]:
        assert (row["seconds"] is not None) == (row["correct"] is not None) == row["chosen"]


def test_without_generated_code_the_peak_is_blass(run_json, monkeypatch):
    monkeypatch.setattr(comparison, "peak_for", peak.peak_for)
    found = run_json("check", LAYER, "--max-isa=numpy")["problems"][0]["peak"]
    assert "BLAS" in found["source"]
    assert 0 < found["flops"] < math.inf


def test_plot(tmp_path):
    image = pytest.importorskip("matplotlib.image")
    path = tmp_path / "times.png"
    assert main(["bench", LAYER + "n$^$", "mb0ic3ih8oc4kh3", f"--plot={path}"]) == 0
    assert np.ptp(image.imread(path)) > 0


@pytest.mark.parametrize("file", ["missing/times.png", "times.txt", "no-matplotlib.png"])
def test_a_plot_that_cannot_be_made_stops_before_any_work(tmp_path, capsys, monkeypatch, file):
    if file.startswith("no-"):
        monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["bench", LAYER, f"--plot={tmp_path / file}"]) == 2
    out, err = capsys.readouterr()
    assert not out
    assert "--plot" in err
    assert not list(tmp_path.iterdir())


def test_clearing_the_cache_keeps_the_tuning_unless_asked(run_json):
    def records(*flags):
        found = run_json("cache", *flags)
        return found["kernels"]["records"], found["tuning"]["records"]

    assert records() == (0, 0)
    KERNELS.put("a", b"code")
    TUNING.put("a", b"times")
    assert records() == (1, 1)
    assert records("--clear") == (0, 1)
    assert records("--clear", "tuning") == (0, 0)


@posix
@pytest.mark.parametrize("flags", [[], ["--json"]], ids=str)
def test_a_closed_pipe_is_quiet(flags):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [*COMMAND, "explain", LAYER, *flags], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, b"")


def test_ctrl_c_is_quiet(capsys, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(explain.primitive, "explain", interrupted)
    assert main(["explain", LAYER]) == 130
    assert capsys.readouterr() == ("", "")
