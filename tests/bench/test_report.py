"""The arithmetic of a benchmark's report, its page, and its file."""

import base64
import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from spec_plugins import ConfigError
from spec_plugins.bench import analysis, page, report
from spec_plugins.bench.results import PLAIN, Entry, Experiment, Results, Run, Sample

SETTING = {"model": "m", "dtype": "d", "device": "c", "batch_size": 1, "quantize": None, "disk_layers": 0}
SETTING |= {"processes": 1, "parameters": 10**9, "seed": 0, "versions": {"torch": "2"}}
ORIGINS = {name[0]: name for name in ("accepted", "recovered", "bonus", "plain")}


def run(method, task, tokens, seconds, passes, drafted=0, accepted=0, marks="", log_prob=None, text="x", phases=()):
    sample = Sample(text, tokens, [text] * len(tokens), [ORIGINS[mark] for mark in marks] or None, log_prob)
    decoding = (len(tokens) - 1, seconds - 1)
    return Run(method, task, 1, 0, 5, [sample], seconds, *decoding, passes, drafted, accepted, dict(phases))


def results(runs, sampled=False, peaks=(), assistant="ngram"):
    methods = {each.method: Entry(None if each.method == PLAIN else {"drafter": assistant}) for each in runs}
    generation = {"do_sample": sampled, "max_new_tokens": 4}
    return Results("plan", [Experiment("", generation, methods, len(runs) // 2, None, runs)], SETTING, dict(peaks))


def rows(results, method="ours"):
    return [" ".join(line.split()) for line in report.render(results).splitlines() if line.startswith(method)]


def test_the_tables():
    runs = [
        run(PLAIN, "a", [1, 2, 3, 4], 5, 4),
        run("ours", "a", [1, 2, 3, 4], 2, 2, 2, 2),
        run(PLAIN, "b", [1, 2, 3, 4], 5, 4),
        run("ours", "b", [1, 2, 3, 9], 3, 3, 2, 1),
    ]
    both = results(runs, peaks={PLAIN: 100_000_000, "ours": 110_000_000})
    assert rows(both) == ["ours 1.60 2.00x 1.67-2.50 2.67x 1.60 75% 110 (+10.0%) 1/2", "ours 2.50x 1.67x"]
    assert report.render(both).endswith("assistant={'drafter': 'ngram'})")


def test_a_slower_method_is_not_recommended():
    assert report.render(results([run(PLAIN, "a", [1], 2, 1), run("ours", "a", [1], 3, 1)])).endswith("=False)")


def test_a_shorter_sample_is_not_taken_for_a_slower_method():
    """Each reads the prompt in 1 s. Then plain decoding takes 0.1 s a token, and ours 0.05 s."""
    both = results([run(PLAIN, "a", [1] * 101, 11, 101), run("ours", "a", [1] * 11, 1.5, 5)])
    assert " 1.33x 1.33-1.33 2.00x " in rows(both)[0]
    assert analysis.fastest(both) == "ours"


def test_rows_in_step_start_a_draft_together():
    first, second = (run("ours", "a", [0] * 5, 2, 3, marks=marks) for marks in ("paaaa", "prar"))
    both = replace(first, samples=first.samples + second.samples, in_step=True)
    assert analysis.accepted_by_position([both]) == [(4, 5), (1, 2)]


def test_log_probabilities_are_paired_by_prompt():
    scores = [(-1.0, -1.1), (-2.0, -2.2), (-3.0, -3.3)]
    runs = [
        run(m, "a", [1, 2], 2, 2, log_prob=s) for pair in scores for m, s in zip((PLAIN, "ours"), pair, strict=True)
    ]
    # Student's t is 4.303 at two degrees of freedom, and the standard deviations are 1.1 and 0.1.
    assert rows(results(runs, sampled=True))[0].endswith("-2.200 ± 2.731 -0.200 ± 0.248")


def test_acceptance_by_position_counts_only_places_that_were_ruled_on():
    assert analysis.accepted_by_position([run("ours", "a", [0] * 10, 2, 5, marks="paarrabpab")]) == [
        (3, 4),
        (1, 1),
        (0, 1),
    ]


def test_figure_1_is_predicted_from_acceptance_and_costs():
    """Every other token is kept, a step takes 1 s, and a draft token 0.25 s to draw and 0.125 s to score."""
    marks, runs = {0: "p" * 5, 1: "prrabab", 2: "prraraab"}, []
    for length, text in marks.items():
        seconds, tokens = 1 + 4 * (1 + 0.375 * length), [0] * len(text)
        runs.append(run(str(length), "a", tokens, seconds, 5, 4 * length, marks=text, phases={"draft": length}))
    sweep = analysis.sweep(Experiment("", {}, {str(k): Entry({}, k) for k in marks}, 1, None, runs))
    assert (sweep.acceptance, sweep.step, sweep.draft_step, sweep.row) == (0.5, 1, 0.25, 0.125)
    assert list(sweep.predicted()) == sweep.measured
    assert (sweep.measured[2].efficiency, sweep.measured[2].total_seconds) == (1.75 / 3, 128)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_text_stays_text():
    text = '</pre><script src="x">$\\frac$ & 日本'
    runs = [run(PLAIN, text + "\x1b", [1] * 12, 5, 12)]
    runs += [run(text, text + "\x1b", [1] * 12, 2, 7, 6, 5, marks="p" + "ab" * 5 + "r", text=text)]
    parsed = Page(page.render(results(runs, assistant=text)))
    assert not {tag for tag, _ in parsed.tags} & {"script", "link", "a", "iframe"}
    assert text * 12 in parsed.text
    assert parsed.text.rstrip().endswith(f"assistant={ {'drafter': text}!r})")
    marks = [attributes["title"][0] for _, attributes in parsed.tags if "title" in attributes]
    assert "".join(marks) == "p" + "ab" * 5 + "r"
    sources = [attributes["src"].partition(",") for _, attributes in parsed.tags if "src" in attributes]
    assert [kind for kind, _, _ in sources] == ["data:image/svg+xml;base64"] * 3
    for _, _, data in sources:
        assert text in "".join(ElementTree.fromstring(base64.b64decode(data)).itertext())


def test_format_1_opens_whole(tmp_path):
    saved = Path(__file__).parents[1] / "released" / "93f394f" / "results-format-1.json"
    loaded = Results.load(saved)
    assert "2.46x" in report.render(loaded)
    assert "a 0.0556M target" in " ".join(report.render(loaded).split())
    loaded.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(saved.read_text())


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format": 2}', "Upgrade"), ('{"format": 1}', "does not hold"), ("[1]", "does not hold"), ('{"for', "does not")],
)
def test_a_file_that_is_not_results(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(ConfigError, match=message):
        Results.load(tmp_path / "a.json")
