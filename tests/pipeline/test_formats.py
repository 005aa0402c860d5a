"""Golden tests for stored keys and for names that are looked up by string."""

import json
from pathlib import Path
from pkgutil import resolve_name

import pytest

import mpc2c
from mpc2c.pipeline.inputs import Fingerprint, PipelineInput
from mpc2c.pipeline.options import Options
from mpc2c.pipeline.stages import get_stages
from support.runs import PENDULUM, PROGRAM, create_project

DEPLOYMENT_STAGES = "export build flash verify timing closed-loop simulate report"


def read_json(project, name):
    return json.loads((project.output_directory / name).read_text())


def list_key_paths(value, prefix=""):
    """Return the dotted path of every key in nested JSON objects and arrays."""
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    if not isinstance(value, dict):
        return set()
    paths = {prefix + key for key in value}
    return paths.union(*(list_key_paths(item, f"{prefix}{key}.") for key, item in value.items()))


@pytest.mark.parametrize("name", ["summary.json", "mpc2c-run.json", "check.json"])
def test_new_run_has_every_key_of_a_format1_run(pendulum, format1_run, name):
    stored, current = read_json(format1_run, name), read_json(pendulum, name)
    assert current.get("format") == stored.get("format")
    missing = list_key_paths(stored) - list_key_paths(current)
    assert {path for path in missing if not path.startswith("files.firmware/")} == set()


def test_manifest_keys(program):
    manifest = read_json(program, "mpc2c-run.json")
    assert " ".join(manifest) == "format files state"
    assert " ".join(manifest["state"]) == "model subject fingerprint options stages"
    assert " ".join(manifest["state"]["stages"]["train"]) == (
        "line figures reasons blocks key revision needs files finished seconds"
    )


def test_log_summary_keys(program):
    log = program.root / "log.csv"
    rows = (f"{index / 400},0.1,{index / 200 + 0.1 - (index == 0)}\n" for index in range(150))
    log.write_text("a,b,x\n" + "".join(rows))
    metrics = program.run("sample", data=log).summary["sample"]["log"]
    assert (
        " ".join(metrics) == "rows comments checked unsolved disagreeing tolerance replaced worst"
    )
    assert " ".join(metrics["worst"][0]) == "line output logged solver share"


@pytest.mark.parametrize(
    ("kind", "text"), [("mpc", PENDULUM), ("program", PROGRAM)], ids=["mpc", "program"]
)
def test_stored_fingerprint_still_matches(tmp_path, kind, text):
    """A failure means that an upgrade would retrain every user's controller."""
    stored = json.loads((Path(__file__).parent / "data/fingerprints.json").read_text())[kind]
    source = PipelineInput.from_model(create_project(tmp_path, text).model)
    assert source.fingerprint.matches(Fingerprint(stored["structure"], stored["checksums"]))


def test_stored_input_keys_of_the_controller_still_match(program):
    """A failure means that an upgrade would retrain every user's controller."""
    stages = read_json(program, "mpc2c-run.json")["state"]["stages"]
    assert [stages[name]["key"][:16] for name in ("train", "quantize")] == [
        "a90d407efb37590a",
        "44136fa355b3678a",
    ]


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("mpc", f"sample check train quantize validate {DEPLOYMENT_STAGES}"),
        ("program", f"sample check train quantize validate {DEPLOYMENT_STAGES}"),
        ("network", f"read quantize validate {DEPLOYMENT_STAGES}"),
        ("twoscale", "train assess layers"),
    ],
)
def test_stage_table_resolves(kind, names):
    stages = get_stages(kind)
    assert " ".join(stages) == names
    for index, stage in enumerate(stages.values()):
        assert callable(resolve_name(f"mpc2c.pipeline.stages.{stage.function}"))
        assert set(stage.dependencies) <= set(list(stages)[:index])
        assert all(hasattr(Options(), name) for name in stage.option_names)


def test_public_names_resolve():
    names = "Input Parameter Plant State MPC Program Encoder Motor Rig load_model Result"
    for name in [*names.split(), "convert", "run", "simulate"]:
        assert getattr(mpc2c, name).__name__ == name
