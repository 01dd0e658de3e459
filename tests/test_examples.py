"""The examples, as users run them. Those that train get a tiny base model, so their labels are not checked."""

import subprocess
import sys

from tests.support import ROOT


def get_output(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, input="y\n" * 3, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_supervise_example_steers_only_in_the_first_round():
    first, _, second, _ = get_output("supervise.py").splitlines()
    assert "success True, steered 1, library ['order-ids.md']" in first and "success True, steered 0" in second


def test_a_delegated_edit_passes_on_the_retry():
    assert get_output("delegate.py").startswith("Passed True after 2 tries")


def test_review_contract_example_prints_its_findings(base):
    assert get_output("review_contract.py", base()).lower().count("signed with") == 3


def test_cite_rule_example_finds_the_rule(base):
    output = get_output("cite_rule.py", base())
    assert output.index("under R-1") < output.index("under R-3")
