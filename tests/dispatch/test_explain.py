"""Reports: as text, HTML and JSON, inside `Unimplemented`, and from a running program."""

import html
import json
import pickle
import re

import attrs
import pytest
from rich.console import Console
from support.cases import LISTED, RUNNABLE, algorithm_of, normal

import primdispatch as pdx
from primdispatch.api.binder import recent_calls
from primdispatch.dispatch.choice import choices


@pytest.fixture(
    params=[
        ("ic64ih224oc64kh3ph1", "nchw", {"heuristics": "acl", "threads": 32}),
        ("g4ic8oc8_id9kd2sd2dd1", "aBx8b", {"post_ops": ["relu", pdx.Sum(2), pdx.Binary("mul")]}),
        ("ic17oc17_iw8ow4kw1pw0sw2", "any", {"max_scratch": 0, "max_isa": "avx2"}),
        ("ic8ih20oc8kh1", "nhwc", {"impl": "winograd"}),
        ("ic8ih20oc8kh3", "nhwc", {"engine": "cuda"}),
        ("mb0ic8ih20oc8kh3", "nhwc", {}),
    ],
    ids=lambda param: param[0],
)
def report(request):
    text, tag, attr = request.param
    return pdx.explain(pdx.ConvDesc.parse(text, tag), pdx.Attr(**attr))


def can_run_here(verdict):
    return not any(reason.code in ("isa", "extra", "no_exec") for reason in verdict.reasons)


def test_the_choice_comes_first_and_what_cannot_run_here_takes_one_line():
    report = pdx.explain(pdx.ConvDesc.parse("ic64ih56oc64kh3sh2ph1"))
    entries = str(report).split("\n\n", 1)[1].splitlines()
    assert entries[0].split()[:2] == ["chosen", report.chosen]
    absent = {v.impl.split(":")[1] for v in report.verdicts if not can_run_here(v)}
    (line,) = (line for line in entries if any(isa in line for isa in absent))
    assert all(isa in line for isa in absent)


def test_the_text_has_the_problem_the_choice_and_every_reason_and_fix(report):
    text = str(report)
    assert report.problem in text
    assert (report.chosen or "") in text.splitlines()[0]
    for verdict in filter(can_run_here, report.verdicts):
        for reason in verdict.reasons:
            assert reason.kind in ("unsupported", "heuristic")
            assert reason.message in text
            assert (reason.fix or "") in text or reason.code == "estimate"  # which share one fix
    assert "\x1b" not in text


def test_a_terminal_gets_the_same_text_in_colour(report):
    console = Console(force_terminal=True, color_system="standard", no_color=False, width=400)
    with console.capture() as captured:
        console.print(report)
    assert "\x1b[" in captured.get()
    assert re.sub(r"\x1b\[[0-9;]*m", "", captured.get()).split() == str(report).split()


def test_a_notebook_gets_the_same_text_as_html(report):
    assert (
        html.unescape(re.sub(r"<[^>]*>", "", report._repr_html_())).split() == str(report).split()
    )


def test_html_is_escaped(report):
    reason = pdx.Reason("code", "unsupported", "<b>a & b</b>", fix="<i>")
    verdicts = (pdx.Verdict("some:numpy", (reason,)),)
    page = attrs.evolve(report, verdicts=verdicts)._repr_html_()
    assert "&lt;b&gt;a &amp; b&lt;/b&gt;" in page
    assert "<i>" not in page


def test_to_dict_is_strict_json(report):
    found = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (found["problem"], found["chosen"]) == (report.problem, report.chosen)
    assert [
        (v["impl"], v["accepted"], [r["code"] for r in v["reasons"]]) for v in found["verdicts"]
    ] == [(v.impl, v.accepted, [r.code for r in v.reasons]) for v in report.verdicts]


@pytest.mark.parametrize(
    ("text", "changed"),
    [("ic8iw9oc8kw3", False), ("ic8iw9oc8kw3dw1", True), ("ic8iw8oc8kw1sw2", True)],
)
def test_it_shows_when_normalising_changed_the_problem(text, changed):
    assert ("changed" in pdx.explain(pdx.ConvDesc.parse(text)).to_dict()["normalised"]) == changed


def test_a_plan_explains_its_own_choice():
    plan = pdx.plan_conv(normal(1, 3, 8, 8), normal(4, 3, 3, 3), max_isa="numpy")
    assert plan.explain().chosen == plan.impl
    assert pdx.ConvDesc.parse(plan.explain().problem).dst.dims == plan.out_shape


def test_unimplemented_carries_the_report_even_to_another_process():
    with pytest.raises(NotImplementedError) as refusal:
        pdx.conv(normal(1, 3, 8, 8), normal(4, 3, 1, 1), algorithm="winograd")
    for error in (refusal.value, pickle.loads(pickle.dumps(refusal.value))):
        assert isinstance(error, pdx.Unimplemented)
        assert error.report.chosen is None
        assert [verdict.impl for verdict in error.report.verdicts] == LISTED
        assert str(error.report) in str(error)


@pytest.mark.parametrize(("level", "reports", "timings"), [("0", 0, 0), ("1", 1, 0), ("2", 1, 3)])
def test_verbose_explains_once_and_times_each_call(level, reports, timings, monkeypatch, capsys):
    choices.clear()
    recent_calls.clear()
    monkeypatch.setenv("PRIMDISPATCH_VERBOSE", level)
    for _ in range(3):
        pdx.conv(normal(1, 3, 8, 8), normal(4, 3, 5, 5))
    printed = capsys.readouterr()
    assert not printed.out
    assert printed.err.count("ic3oc4") == reports + timings
    assert all((algorithm_of(entry) in printed.err) == bool(reports) for entry in RUNNABLE)


def test_an_unknown_verbose_level_is_named(monkeypatch):
    monkeypatch.setenv("PRIMDISPATCH_VERBOSE", "loud")
    with pytest.raises(pdx.InvalidArguments, match="PRIMDISPATCH_VERBOSE"):
        pdx.conv(normal(1, 8), normal(1, 1, 3))
