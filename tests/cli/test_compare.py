"""`mpc2c compare` and `mpc2c.compare`."""

import json
import re
import shutil

import pytest
from matplotlib.figure import Figure

import mpc2c
from mpc2c.errors import InputError
from mpc2c.network.onnx_write import to_onnx
from support.float_networks import create_random_network
from support.runs import read_tree


@pytest.fixture
def figures(monkeypatch, tmp_path):
    """Record each saved figure, and work in a temporary directory."""
    saved, save_figure = [], Figure.savefig

    def record_figure(figure, *arguments, **options):
        saved.append(figure)
        save_figure(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", record_figure)
    monkeypatch.chdir(tmp_path)
    return saved


def get_line_counts(figure):
    return {axes.get_ylabel(): len(axes.lines) for axes in figure.axes}


def copy_run(project, destination, old="", new=""):
    """Copy a run directory, and replace a string of its summary."""
    summary_path = shutil.copytree(project.output_directory, destination) / "summary.json"
    summary_path.write_text(summary_path.read_text().replace(json.dumps(old), json.dumps(new)))
    return destination


def test_table_and_overlay_leave_runs_unchanged(run_cli, pendulum, figures, tmp_path):
    other = copy_run(pendulum, tmp_path / "other")
    metrics = pendulum.run("validate", seed=1).summary["validate"]
    before = read_tree(tmp_path)
    status, text = run_cli("compare", pendulum.output_directory, other)
    rows = {label: cells for label, *cells in (re.split(r" {3,}", x) for x in text.splitlines())}
    assert status == 0 and rows["Verdict"] == ["passed", "passed"]
    efforts = metrics["control_effort"]["torque"], metrics["mpc_control_effort"]["torque"]
    assert rows["RMS effort, torque (N m)"][0] == "{:.3g} [{:.3g}]".format(*efforts)
    assert rows["Overshoot, rate (% of scale)"][0].startswith(
        f"{100 * metrics['overshoot']['rate']:.3g} ["
    )
    assert rows["Failed rollouts"][0] == "0 of 10,000"
    assert {"Settling time, median (s)", "Margin, delay (ms)", "Cost ratio"} <= rows.keys()
    assert all(cell.isdigit() for cell in rows["LX6 instructions"])
    labels = ["angle (rad)", "rate (rad/s)", "torque (N m)", "cost ratio"]
    assert get_line_counts(figures[-1]) == dict.fromkeys(labels, 2)
    after = read_tree(tmp_path)
    assert after.pop("comparison.png").startswith(b"\x89PNG") and after == before


def test_program_and_converted_network_show_worst_error(pendulum, failed_program, figures):
    network_path = pendulum.root / "net.onnx"
    network_path.write_bytes(to_onnx(create_random_network((1, 4, 1), "relu")))
    converted = mpc2c.convert(network_path, output="converted", until="export")
    result = mpc2c.compare(pendulum.output_directory, failed_program.output_directory, converted)
    assert result.table["Verdict"] == ["passed", "failed", "passed"]
    assert result.table["Cost ratio"][1:] == ["-", "-"]
    worst_error = 100 * converted.summary["validate"]["worst_error"]
    assert result.table["Worst error (% of range)"][::2] == ["-", f"{worst_error:.3g}"]
    assert mpc2c.Result.load(failed_program.output_directory).reasons[0] in str(result)
    assert get_line_counts(figures[-1])["worst error (% of range)"] == 2


def test_unvalidated_run_has_a_remedy_and_no_plot(pendulum, figures):
    sampled = mpc2c.run(pendulum.model, "sampled", until="sample", samples=200)
    result = mpc2c.compare(sampled, sampled)
    assert result.table["Verdict"] == ["not validated"] * 2 and result.plot is None
    assert "mpc2c validate MODEL -o sampled" in result.notes[0]


def test_format1_run_gets_its_metrics_by_the_stated_remedy(pendulum, format1_run, figures):
    directories = format1_run.output_directory, pendulum.output_directory
    result = mpc2c.compare(*directories)
    assert result.table["Settling time, median (s)"][0] == "-"
    assert float(result.table["Cost ratio"][0]) == pytest.approx(1, abs=0.1)
    assert f"mpc2c validate MODEL -o {directories[0]}" in str(result)
    format1_run.run("validate")
    assert "train" not in format1_run.observer.executed_stages
    assert mpc2c.compare(*directories).table["Settling time, median (s)"][0] != "-"


def test_different_signals_are_not_overlaid(pendulum, figures, tmp_path):
    other = copy_run(pendulum, tmp_path / "other", "angle", "height")
    result = mpc2c.compare(pendulum.output_directory, other)
    assert result.table["Overshoot, height (% of scale)"][0] == "-"
    assert get_line_counts(figures[-1]) == {"cost ratio": 2}
    assert f"{other} is not overlaid" in str(result)


def test_names_stay_text(run_cli, pendulum, figures, tmp_path):
    name = "_[red]$\\frac{$ 角\x1b[2J\nx"
    copy_run(pendulum, tmp_path / name, "N m", name)
    status, text = run_cli("compare", name, name)
    expected = "_[red]$\\frac{$ 角 [2J x"
    assert status == 0 and "\x1b" not in text and f"torque ({expected})" in text
    assert [label.get_text() for label in figures[-1].legends[0].texts] == [expected] * 2


@pytest.mark.parametrize("summary", [None, "", "[]", '{"reasons": []}'])
def test_other_path_is_rejected(run_cli, pendulum, tmp_path, summary):
    if summary is not None:
        (tmp_path / "other").mkdir()
        (tmp_path / "other/summary.json").write_text(summary)
    status, text = run_cli("compare", pendulum.output_directory, "other")
    assert status == 2 and text.startswith("error: 'other' ") and text.count("\n") == 1
    assert not (tmp_path / "comparison.png").exists()


def test_only_an_earlier_plot_is_overwritten(pendulum, figures, tmp_path):
    directory = pendulum.output_directory
    for _ in range(2):
        plot_path = mpc2c.compare(directory, output=tmp_path / "plots").plot
    assert plot_path == tmp_path / "plots/comparison.png"
    Figure().savefig(plot_path)
    before = read_tree(tmp_path)
    errors = {plot_path: "will not overwrite", directory: "inside a compared", "a.svg": ".png file"}
    for output, message in errors.items():
        with pytest.raises(InputError, match=message):
            mpc2c.compare(directory, output=output)
    assert read_tree(tmp_path) == before
