"""`finetune.evaluate`, the command's output and the HTML report."""

import json
import os
import re
import shutil
import subprocess

import pandas as pd
import pytest
from matplotlib.figure import Figure

from finetune import Decider, InputError, evaluate
from finetune.evaluation.charts import plot_loss_curves
from finetune.evaluation.report import check_report_path
from tests.support import ROOT, make_rows, run_training, write_jsonl

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = "<script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\">"


def make_table(row_count, seed=0):
    rows = make_rows(row_count, seed)
    return [{"text": row["input"], "label": row["output"].replace("REJECT", "<B>$^$")} for row in rows]


@pytest.fixture(scope="module")
def train_head(encoder_factory, tmp_path_factory):
    def train(rows, **options):
        return run_training(encoder_factory(), tmp_path_factory.mktemp("head") / "run", rows, method="head", **options)

    return train


@pytest.fixture(scope="module")
def checkpoint(train_head):
    return train_head(make_table(60), out_of_scope=True)


def read_table(html, heading):
    table = html.split(f"<h3>{heading}")[1].split("</table>")[0]
    return [re.findall(r"<td[^>]*>(.*?)</td>", row, re.DOTALL) for row in table.split("<tr>")[2:]]


def open_in_browser(page, profile):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom" + (" --no-sandbox" if os.geteuid() == 0 else "")
    command = [BROWSER, *flags.split(), f"--user-data-dir={profile}", page.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


def test_evaluate_returns_the_json_of_the_command_for_every_source(cli, checkpoint, tmp_path):
    rows = make_table(30, seed=1)
    path = write_jsonl(tmp_path / "test.jsonl", rows)
    expected = json.loads(cli("evaluate", "--model_path", checkpoint.folder, "--dataset_path", path, "--json")[1])
    assert evaluate(checkpoint.folder, path) == expected
    assert evaluate(checkpoint.folder, rows) == expected
    frame = pd.DataFrame(rows).rename(columns={"text": "a", "label": "b"})
    assert evaluate(checkpoint.folder, frame, text_column="a", label_column="b") == expected
    manual = (ROOT / "docs" / "evaluation.md").read_text()
    assert [key for key in (*expected, *expected["questions"]["decision"]) if f"`{key}`" not in manual] == []


def test_evaluate_rejects_invalid_arguments(checkpoint):
    with pytest.raises(InputError, match="min_confidence cannot be applied"):
        evaluate(Decider.from_pretrained(checkpoint.folder), make_table(3), min_confidence=0.5)
    with pytest.raises(InputError, match="model must be a Decider or a checkpoint's path, got list"):
        evaluate(make_table(3), checkpoint.folder)


def test_report_tables_match_the_summary(checkpoint, tmp_path):
    rows = make_table(60, seed=1)
    summary = evaluate(checkpoint.folder, rows, min_confidence=0.8, report=tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    assert 0 < summary["abstention_rate"] < 1
    expected = ["0.80", f"{1 - summary['abstention_rate']:.1%}", f"{summary['selective_accuracy']:.1%}"]
    assert expected in [row[:3] for row in read_table(html, "Confidence thresholds")]
    metrics = summary["per_label"]["[CONFIRM]"]
    expected = ["[CONFIRM]", f"{metrics['precision']:.1%}", f"{metrics['recall']:.1%}", f"{metrics['f1']:.3f}", "20"]
    assert expected in read_table(html, "Precision and recall")
    assert len(read_table(html, "Most confident errors")) == round(60 * (1 - summary["accuracy"]))
    assert html.count("<img") == html.count("<figcaption>") == 4
    check_report_path(tmp_path / "report.html")


def test_report_has_a_section_for_each_question(train_head, tmp_path):
    rows = []
    for index, row in enumerate(make_table(60)):
        tags = [tag for tag in ("file", "order") if tag in row["text"].split()]
        labels = {"action": row["label"], "tags": tags} | ({"urgent": index % 2 == 0} if index % 5 else {})
        rows.append({"input": row["text"], "labels": labels})
    directory = train_head(rows).folder
    rows[1]["labels"]["tags"] = [] if rows[1]["labels"]["tags"] else ["file"]
    evaluate(directory, rows, compare_to=directory, report=tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    assert re.findall("<h2>(.*)</h2>", html) == ["action", "tags", "urgent", "Comparison", "Training"]
    assert html.count('alt="Confusion matrix"') == 2
    assert "boolean question with 48 labelled rows" in html


def test_comparison_lists_fixed_and_broken_rows(cli, checkpoint, train_head, tmp_path):
    other = train_head([row for row in make_table(60) if row["label"] != "[CONFIRM]"])
    rows = make_table(45, seed=1)
    path = write_jsonl(tmp_path / "test.jsonl", rows)
    flags = "--dataset_path", path, "--compare_to", other.folder, "--report", tmp_path / "report.html"
    output = cli("evaluate", "--model_path", checkpoint.folder, *flags)[1]
    html = (tmp_path / "report.html").read_text()
    comparison = evaluate(checkpoint.folder, path, compare_to=other.folder)["comparison"]
    assert len(comparison["fixed"]) - len(comparison["broken"]) == round(45 * comparison["difference"]) > 0
    assert f"Fixed: {len(comparison['fixed'])}\n" in output and f"Broken: {len(comparison['broken'])}\n" in output
    first = comparison["fixed"][0]
    assert f"{path}:{first['index'] + 1}: {first['other']} -> {first['predicted']}" in output
    assert rows[first["index"]]["text"] in read_table(html, "Fixed")[0][0]


def test_loss_chart_plots_only_comparable_curves():
    curve = [{"step": 1, "loss": 0.9}, {"step": 1, "eval_loss": 0.1, "eval_objective": 0.8}]
    for entries, expected in ((curve, [[0.9], [0.8]]), ([curve[0], {"step": 1, "eval_loss": 0.1}], [[0.9]])):
        axes = Figure().subplots()
        plot_loss_curves(axes, entries)
        assert [list(line.get_ydata()) for line in axes.lines] == expected


def test_check_report_path_accepts_only_earlier_reports(tmp_path):
    path = tmp_path / "report.html"
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    path.write_text(f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n<title>Evaluation of run</title>')
    check_report_path(path)
    path.write_text("<title>Evaluation of my notes</title>")
    with pytest.raises(InputError, match="not an earlier report"):
        check_report_path(path)


@pytest.fixture
def report_with_markup(checkpoint, tmp_path):
    rows = [{"input": MARKUP, "label": label} for label in checkpoint.protocol.labels]
    evaluate(checkpoint.folder, rows, report=tmp_path / "report.html")
    return tmp_path / "report.html"


def test_report_escapes_row_text_and_labels(report_with_markup):
    html = report_with_markup.read_text()
    assert not re.search(r"""<script|<B>|(src|href)=["'](?!data:)""", html)
    assert "&lt;script&gt;document.title" in html and "[&lt;B&gt;$^$]" in html


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_report_images_load_and_row_text_does_not_run_in_a_browser(report_with_markup, tmp_path):
    # The probe replaces the content policy, so that it can run and only the escaping is tested.
    probe = "<script>onload = () => document.title += ' ' + [...document.images].map(i => i.naturalWidth > 0)</script>"
    report_with_markup.write_text(re.sub(r"<meta http-equiv[^>]*>", probe, report_with_markup.read_text()))
    dom = open_in_browser(report_with_markup, tmp_path / "profile")
    assert "<title>Evaluation of run true,true,true,true</title>" in dom
