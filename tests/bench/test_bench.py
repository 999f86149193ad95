import re
from pathlib import Path

import pytest
import torch
from families import seq2seq
from helpers import VOCAB, save_with_tokenizer, tiny, tokenizer

from spec_plugins.bench import methods
from spec_plugins.bench.plan import Plan, Trial
from spec_plugins.bench.results import Results
from spec_plugins.bench.timing import Job
from spec_plugins.cli import main
from spec_plugins.config import AssistantConfig
from spec_plugins.workload import Workload
from spec_plugins.workload.placement import Placement

pytestmark = pytest.mark.slow


@pytest.fixture
def bench(folder, tmp_path, capsys, monkeypatch):
    """Runs the command in an empty folder, and returns what it printed and saved."""
    monkeypatch.chdir(tmp_path)

    def bench(*flags, status=0, page=False):
        with monkeypatch.context() as patch:
            if not page:  # plots take seconds
                patch.setattr("spec_plugins.bench.page.render", lambda results: "")
            assert main(["bench", "--model", folder, "--max-new-tokens", "12", "--no-memory", *flags]) == status
        return capsys.readouterr(), [Results.load(path) for path in sorted(tmp_path.glob("bench-*.json"))]

    return bench


@pytest.fixture
def interrupt(monkeypatch):
    """Ctrl-C in the run of this number. Returns the runs that were started."""

    def interrupt(number):
        started, run = [], Job.run

        def counted(job, name, *rest):
            started.append((name, job.prompts[0].line))
            if len(started) == number:
                raise KeyboardInterrupt
            return run(job, name, *rest)

        monkeypatch.setattr(Job, "run", counted)
        return started

    return interrupt


def test_bench_runs_every_method(bench, folder, tmp_path):
    printed, (results,) = bench("--assistant", folder, "--assistant", "ngram", "--draft-tokens", "3", page=True)
    assert printed.out.count(" 4/4") == 6
    passes = {run.method: run.target_passes for run in results.experiments[0].runs}
    assert passes["plain generate"] == passes["ours, no drafter"] == 12
    assert passes[f"ours, {folder.rpartition('/')[2]} (draft_tokens=3)"] < 12
    assert passes["transformers assistant_model"] < 12
    (page,) = tmp_path.glob("*.html")
    assert page.read_text().count("<img ") == 3
    assert bench("--from", str(page.with_suffix(".json")))[0].out == printed.out


def test_bench_in_batches(bench):
    printed, (results,) = bench("--assistant", "self", "--batch-size", "3")
    assert printed.out.count(" 4/4") == 3
    assert "they do not take batches" in printed.err
    assert [run.new_tokens for run in results.experiments[0].runs] == [36] * 3 + [12] * 3
    assert not any(run.in_step for run in results.experiments[0].runs)
    heading, *rows = (re.split(" {2,}", line) for line in printed.out.split("\n\n")[2].splitlines()[:4])
    whole, per_row = ([float(row[heading.index(name)]) for row in rows] for name in ("tokens/pass", "per row"))
    assert (whole[:2], per_row[:2]) == ([2, 2], [1, 1])  # 4 prompts in 2 batches, plainly and with no drafter
    assert 1 <= per_row[2] < whole[2]
    flags = ["--batch-size", "4", "--verifier", "coupled", "--do-sample", "--baselines", "--json", "bench-z.json"]
    assert [run.in_step for run in bench(*flags)[1][-1].experiments[0].runs] == [False, True]


def test_an_interrupted_run_goes_on_to_the_same_outputs(bench, interrupt):
    flags = ["--assistant", "ngram", "--baselines", "--temperature", "1.5"]
    _, (whole,) = bench(*flags)
    started = interrupt(6)
    printed, (part,) = bench(*flags, "--restart", status=130)
    assert "2 of 4 runs" in printed.out
    printed, (resumed,) = bench(*flags)
    assert [line for _, line in started[6:]] == [3, 3, 4, 4]
    assert resumed.experiments[0].runs[:4] == part.experiments[0].runs
    assert [run.samples for run in resumed.experiments[0].runs] == [run.samples for run in whole.experiments[0].runs]


def test_results_and_other_files_are_not_written_over(bench, interrupt, tmp_path):
    flags = ["--baselines", "--json", "bench-mine.json"]
    interrupt(3)
    _, (part,) = bench(*flags, status=130)
    printed, (kept,) = bench(*flags, "--seed", "1", status=2)
    assert "other flags or prompts" in printed.err
    assert kept == part
    part.setting["device"] = "an abacus"
    part.save(tmp_path / "bench-mine.json")
    assert "begun with device an abacus" in bench(*flags, status=2)[0].err
    assert bench(*flags, "--seed", "1", "--restart")[1][0].finished
    printed, (whole,) = bench(*flags, "--seed", "1")
    assert "Nothing was measured" in printed.err
    assert "4/4" in printed.out
    assert bench(*flags, status=2)[1] == [whole]
    (tmp_path / "config.json").write_text("{}")
    assert "does not hold the results" in bench("--json", "config.json", status=2)[0].err


@pytest.mark.parametrize("engine", [{"static": False}, {"static": True}, {"graphs": True, "static": False}], ids=str)
def test_the_results_hold_the_setting_as_it_was_given(engine):
    given = {"drafter": "ngram", "engine": engine}
    assert methods.Method("ours", AssistantConfig.parse(given)).entry.assistant == given


def test_each_engine_setting_is_another_plan():
    workload = Workload("m", Placement("auto", "cuda:0", None, 0), False, {})
    settings = ({}, {"static": False}, {"prefix_cache": True})
    lineups = ([methods.Method("ours", AssistantConfig.parse({"engine": engine}))] for engine in settings)
    assert len({Plan([Trial("", workload, lineup, [])], 1, 0, False).digest for lineup in lineups}) == 3


def test_the_papers_experiments(bench, folder, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"category": "qa", "prompt": "a"}\n{"category": "summarization", "prompt": "b"}')
    (tmp_path / "b.txt").write_text("abc abc\n")
    flags = ["--paper", "a.jsonl", "b.txt", "--assistant", folder, "--baselines"]
    printed, (results,) = bench(*flags, page=True)
    assert [{run.task for run in each.runs} for each in results.experiments] == [{"summarization"}] * 2 + [{"all"}]
    settings = [[each.generation.get(key) for key in ("temperature", "top_p", "top_k")] for each in results.experiments]
    assert settings == [[1.0, 0.8, 0], [None] * 3, [0.8, 0.95, 0]]
    assert all(figure in printed.out for figure in ("1.92x", "2.01x", "2.46x", "70B"))
    # The draft is the target, so a round of K drafts yields K + 1 of the 11 tokens after the first.
    passes = [results.experiments[2].of(f"ours, K={length}")[0].target_passes - 1 for length in range(8)]
    assert passes == [11, 6, 4, 3, 3, 2, 2, 2]
    assert next(tmp_path.glob("*.html")).read_text().count("Figure 1") == 2


def test_a_draft_with_another_vocabulary_and_a_quantized_target(bench, tmp_path):
    draft = save_with_tokenizer(tiny(1, vocab_size=VOCAB + 16), tmp_path / "draft")
    printed, (results,) = bench("--assistant", draft, "--limit", "1", "--quantize", "int8")
    assert "transformers assistant_model" in printed.out
    assert results.setting["parameters"] == tiny().num_parameters()


def test_a_static_engine_is_timed_only_once_it_has_its_shapes(bench, interrupt):
    started = interrupt(0)
    bench("--assistant", '{"drafter": "ngram", "engine": {"static": true}}', "--baselines", "--limit", "1")
    assert len(started) == 3 * len({line for _, line in started})


def test_a_prompt_that_is_too_long_is_named(bench, tmp_path):
    (tmp_path / "a.txt").write_text("abc\n" + "a" * 9000)
    assert "Line 2: The prompt has 9000 tokens" in bench("--prompts", "a.txt", status=2)[0].err


def test_a_conversation_is_timed_with_its_roles(bench, tmp_path):
    words = tokenizer()
    words.chat_template = "{% for each in messages %}{{ each.role }}:{{ each.content }}.{% endfor %}"
    tiny().save_pretrained(tmp_path / "m")
    words.save_pretrained(tmp_path / "m")
    rows = '[{"system": "be", "instruction": "abc", "input": "d"}, "e"]'
    (tmp_path / "a.json").write_text(rows)
    _, (results,) = bench("--model", "m", "--prompts", "a.json", "--assistant", "ngram", "--baselines", page=True)
    runs = [(run.line, run.prompt_tokens, run.samples[0].prompt) for run in results.experiments[0].of("plain generate")]
    assert runs == [(1, len("system:be.user:abc\n\nd."), "be\n\nabc\n\nd"), (1, len("user:e."), "e")]


def test_a_report_whose_page_cannot_be_written(bench, tmp_path):
    (tmp_path / "r.json").write_bytes(
        (Path(__file__).parents[1] / "released/93f394f/results-format-1.json").read_bytes()
    )
    (tmp_path / "r.html").mkdir()
    printed, _ = bench("--from", "r.json")
    assert "2.46x" in printed.out
    assert "Cannot write r.html" in printed.err


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_the_log_probability_is_the_targets_own(bench, tmp_path, family):
    model = tiny() if family == "llama" else seq2seq(family)
    (tmp_path / "a.txt").write_text("abc\nabc abc de\n")
    flags = ["--model", save_with_tokenizer(model, tmp_path / "m"), "--prompts", "a.txt", "--batch-size", "2"]
    _, (results,) = bench(*flags, "--temperature", "2", "--baselines")
    for sample in results.experiments[0].runs[1].samples:
        ids, forced = tokenizer()(sample.prompt, return_tensors="pt").input_ids, iter(sample.tokens)
        force = [lambda ids, scores, forced=forced: scores.index_fill(1, torch.tensor(next(forced)), 1e9)]
        settings = {"max_new_tokens": len(sample.tokens), "output_logits": True, "return_dict_in_generate": True}
        logits = torch.cat(model.generate(ids, logits_processor=force, **settings).logits)
        expected = logits.log_softmax(-1)[range(len(logits)), sample.tokens].mean()
        assert sample.log_prob == pytest.approx(float(expected), abs=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--paper", "a", "b"], "needs one --assistant"),
        (["--paper", "a", "b", "--assistant", "ngram"], "needs one --assistant"),
        (["--paper", "a", "b", "--temperature", "0"], "takes no --temperature"),
        (["--json", "missing/a.json"], "Cannot write"),
        (["--html", "missing/a.html"], "Cannot write"),
        (["--json", "a.html"], "cannot both go"),
        (["--from", "missing.json"], "Cannot read"),
    ],
)
def test_wrong_flags_fail_before_the_model_loads(bench, flags, message):
    assert message in bench(*flags, "--model", "./never-loaded", status=2)[0].err


def test_without_the_plotting_extra(bench, monkeypatch, tmp_path):
    monkeypatch.setattr("spec_plugins.errors.find_spec", lambda name: None if name == "matplotlib" else name)
    printed, (results,) = bench("--baselines", "--limit", "1")
    assert "pip install matplotlib" in printed.err
    assert results.finished
    assert not list(tmp_path.glob("*.html"))
    assert "pip install matplotlib" in bench("--html", "a.html", status=2)[0].err


def test_names_of_methods_and_the_settings_behind_them():
    given = [
        "org/draft",
        {"drafter": "auto", "model": "org/draft", "copy": False},
        ["ngram", {"drafter": "self", "bits": 4}],
        {"verifier": {"name": "block"}, "draft_tokens": 0, "engine": {"trees": False}},
    ]
    configs = list(map(AssistantConfig.parse, given))
    assert list(methods.named(configs)) == [
        "draft",
        "auto (model=draft, copy=False)",
        "cascade (drafters=ngram+self (bits=4))",
        "auto (verifier=block, draft_tokens=0, engine=(trees=False))",
    ]
    assert [AssistantConfig.parse(methods.Method("", each).entry.assistant) for each in configs] == configs
    assert list(methods.named([AssistantConfig.parse(name) for name in ("a/draft", "b/draft")])) == [
        "a/draft",
        "b/draft",
    ]


QUICK = "--baselines", "--assistant", "ngram", "--limit", "1"


def test_no_file_of_the_users_is_written_over_or_opened_to_others(bench):
    mine = [Path(name) for name in ("r.html", "r.json.part", "prompts.txt")]
    for path in mine:
        path.write_text("abc")
    flags = *QUICK, "--prompts", "prompts.txt"
    assert "is no report of spec-plugins" in bench(*flags, "--json", "r.json")[0].err
    for output in (["--html", "prompts.txt"], ["--json", "prompts.txt", "--restart"]):
        assert "an input of this command" in bench(*flags, *output, status=2)[0].err
    assert [path.read_text() for path in mine] == ["abc"] * 3
    assert Path("r.json").stat().st_mode & 0o777 == 0o600
    Path("r.json").chmod(0o640)
    bench(*flags, "--json", "r.json", "--restart")
    assert Path("r.json").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("changed", ["target", "draft"])
def test_the_results_of_a_model_that_has_changed_are_not_reported_as_its_own(bench, changed):
    flags = (
        "--model",
        save_with_tokenizer(tiny(), "target"),
        *QUICK,
        "--assistant",
        save_with_tokenizer(tiny(), "./draft"),
    )
    bench(*flags)
    assert "Nothing was measured" in bench(*flags)[0].err
    tiny(1).save_pretrained(changed)
    assert "before a model's files changed" in bench(*flags, status=2)[0].err
