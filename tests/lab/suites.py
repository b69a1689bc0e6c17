"""Kubernetes' own test suites: running one on a lab host, and judging its report."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from harness import SHARE
from harness.host import ADMIN

VERSION = "1.37.2"
PART = f"e2e-{VERSION}"
PROGRAMS = f"/lab/programs/{PART}/bin"
CONFORMANCE = r"\[sig-(api-machinery|apps|auth|network)\].*\[Conformance\]"
LEFT_OUT = yaml.safe_load(Path(__file__).with_name("suites-left-out.yaml").read_text())
LIMIT = 45 * 60


@dataclass
class Spec:
    name: str
    state: str
    seconds: float
    evidence: str


def read_spec(entry):
    name = " ".join([*(entry["ContainerHierarchyTexts"] or []), entry["LeafNodeText"]])
    failure = entry.get("Failure", {})
    place = failure.get("Location", {})
    log = [line[:300] for line in entry.get("CapturedGinkgoWriterOutput", "").splitlines()]
    evidence = [failure.get("Message", "")[:2000], f"{place.get('FileName')}:{place.get('LineNumber')}", *log[-40:]]
    return Spec(name, entry["State"], entry["RunTime"] / 1e9, "\n".join(evidence))


def conformance_specs(host):
    """By Kubernetes' own list, which does not depend on what a run selects."""
    listed = yaml.safe_load(host.run(f"{PROGRAMS}/e2e.test", "--list-conformance-tests").stdout)
    return [it["codename"] for it in listed if re.search(CONFORMANCE, it["codename"])]


def assert_passes(host, suite, focus, total, processes=1):
    """`focus` selects `total` specs, and each has passed unless it is listed as left out."""
    left_out = LEFT_OUT[suite]
    options = [f"--procs={processes}", f"--timeout={LIMIT}s", "--no-color", "--silence-skips", "-v", f"--focus={focus}"]
    options += [f"--skip={re.escape(words)}" for words in left_out]
    options += ["--output-dir=/lab/share", f"--json-report={suite}.json"]
    arguments = [f"--kubeconfig={ADMIN}", f"--kubectl-path=/lab/k8s/{VERSION}/bin/kubectl", "--provider=skeleton"]
    command = [f"{PROGRAMS}/ginkgo", *options, f"{PROGRAMS}/{suite}.test", "--", *arguments]
    run = host.run("sh", "-c", f'"$@" >/lab/share/{suite}.log 2>&1', "sh", *command, code=None, timeout=LIMIT + 300)
    ending, path = (SHARE / f"{suite}.log").read_text(errors="replace")[-4000:], SHARE / f"{suite}.json"
    assert path.exists(), ending

    [report] = json.loads(path.read_text())
    specs = [read_spec(it) for it in report["SpecReports"] or [] if it["LeafNodeType"] == "It"]
    selected = [spec for spec in specs if re.search(focus, spec.name)]
    expected = [spec for spec in selected if not any(words in spec.name for words in left_out)]
    others = [spec for spec in expected if spec.state != "passed"]
    for spec in others:
        print(f"\n==> {spec.state} after {spec.seconds:.0f} s: {spec.name}\n{spec.evidence}")
    passed, omitted = len(expected) - len(others), len(selected) - len(expected)
    print(f"\n{suite}: {passed} of {len(expected)} passed in {run.seconds:.0f} s, and {omitted} were left out")

    assert len(selected) == total, ending
    assert [words for words in left_out if not any(words in spec.name for spec in selected)] == []
    assert [f"{spec.state}: {spec.name}" for spec in others] == []
    assert run.code == 0 and report["SuiteSucceeded"], ending
