"""Run the manual's examples, and check its links."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from mpc2c.rig.simulation import start_realtime_simulation
from mpc2c.target.connect import connect
from support.rigs import compile_stage, get_stage
from support.shipped import build_clone

ROOT = Path(__file__).parents[1]
README, TUTORIAL, RIG_PAGE = ROOT / "README.md", ROOT / "docs/tutorial.md", ROOT / "docs/rig.md"
MANUAL_PAGES = sorted(ROOT.glob("docs/*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", *MANUAL_PAGES]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class CodeBlock(NamedTuple):
    language: str
    source: str
    line_offset: int


def read_code_blocks(page):
    text = page.read_text(encoding="utf-8")
    return [
        CodeBlock(*match.groups(), text.count("\n", 0, match.start(2)))
        for match in CODE_BLOCK.finditer(text)
    ]


def read_python_blocks(page):
    return [block for block in read_code_blocks(page) if block.language == "python"]


def run_python_blocks(page):
    """Run the page's Python blocks in one namespace, with its line numbers in tracebacks."""
    namespace = {"__name__": "__main__"}
    for block in read_python_blocks(page):
        exec(compile("\n" * block.line_offset + block.source, page, "exec"), namespace)
    return namespace


def create_swingup_run(directory):
    """Write the files of a swing-up run that the examples read, from the committed controller."""
    build_clone(directory / "firmware", "native")
    shutil.copy(ROOT / "models/swingup.onnx", directory / "policy.onnx")
    shutil.copy(ROOT / "firmware/generated/integer.json", directory)
    (directory / "summary.json").write_text(json.dumps({"reasons": [], "quantize": {}}))


@pytest.fixture(scope="module")
def swingup_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("swingup")
    create_swingup_run(directory)
    return directory


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if read_python_blocks(page) and page not in (TUTORIAL, RIG_PAGE)],
    ids=lambda page: page.name,
)
def test_python_examples_run(page, request, tmp_path, monkeypatch):
    if any("runs/swingup" in block.source for block in read_python_blocks(page)):
        shutil.copytree(request.getfixturevalue("swingup_run"), tmp_path / "runs/swingup")
    monkeypatch.chdir(tmp_path)
    namespace = run_python_blocks(page)
    assert "result" not in namespace or namespace["result"].passed


def test_rig_examples_drive_a_simulated_rig(tmp_path_factory, monkeypatch, capsys):
    """The example is written for a board, so the native target and a simulated rig replace it."""
    project_directory, case = compile_stage(tmp_path_factory, "native"), get_stage()
    monkeypatch.setattr(
        "mpc2c.target.connect.connect", lambda target: connect("native", project_directory)
    )
    monkeypatch.setattr(
        "mpc2c.link.live.LiveRig",
        lambda session: start_realtime_simulation(session, case.mpc, case.rig),
    )
    namespace = run_python_blocks(RIG_PAGE)
    last_record = capsys.readouterr().out.rsplit("[", 1)[1].split("]")[0].split()
    assert float(last_record[len(case.mpc.states)]) == pytest.approx(namespace["goal"], abs=1e-4)


def apply_diff(directory, source):
    """Apply a diff that has a file name, one removed line and one added line."""
    header, removed, added = source.splitlines()
    path = directory / header.removeprefix("--- ")
    assert removed[1:] in path.read_text()
    path.write_text(path.read_text().replace(removed[1:], added[1:]))


def mask_numbers(text):
    return re.sub(r"\d([\d,.]*\d)?", "#", " ".join(text.split()))


def check_transcript(directory, source):
    """Run each `$` command, and check its exit status and that it prints the lines shown."""
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for entry in re.split(r"^\$ ", source, flags=re.MULTILINE)[1:]:
        command, *expected_lines = entry.splitlines()
        process = subprocess.run(
            command,
            shell=True,
            cwd=directory,
            env=os.environ | {"PATH": search_path},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert process.returncode == (1 if "Failed." in expected_lines else 0), process.stdout
        if command.startswith("mpc2c"):  # Its counts and metrics may vary between machines.
            output = mask_numbers(process.stdout)
            missing_lines = [line for line in expected_lines if mask_numbers(line) not in output]
            assert set(missing_lines) <= {"..."}, process.stdout
        else:
            assert process.stdout.splitlines() == expected_lines


def test_tutorial_prints_what_it_shows(tmp_path):
    for language, source, _ in read_code_blocks(TUTORIAL):
        if language == "console":
            check_transcript(tmp_path, source)
        elif language == "diff":
            apply_diff(tmp_path, source)
        else:
            file_name = re.match(r"(#|//) (\S+)\n", source)[2]
            (tmp_path / file_name).write_text(source)
    assert (tmp_path / "simulation").exists()


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def list_anchors(page):
    """Return the anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"^#+ (.+)$", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_relative_links(page):
    """Return the path and the anchor of each relative link and image."""
    links = re.findall(r'(?:\]\(|src=")(?!\w+:)([^)"#]*)#?([^)"]*)', read_prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken_links = [
        (path, anchor)
        for path, anchor in list_relative_links(page)
        if not path.exists() or (anchor and anchor not in list_anchors(path))
    ]
    assert broken_links == []


def test_readme_links_to_every_page():
    assert {page.resolve() for page in MANUAL_PAGES} <= dict(list_relative_links(README)).keys()
