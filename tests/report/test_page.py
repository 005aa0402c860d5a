"""The reports of real runs, as rendered by a browser."""

from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

import mpc2c
from mpc2c.network.onnx_write import to_onnx
from mpc2c.pipeline.stages import host
from support.float_networks import create_random_network
from support.runs import NONLINEAR_PROGRAM, PENDULUM, PROGRAM, create_project, get_completed_project

SOURCES = {
    "mpc": (PENDULUM, "run"),
    "program": (PROGRAM, "run"),
    "failed": (NONLINEAR_PROGRAM, "export"),
}


def get_section_ids(page):
    return page.locator("section").evaluate_all("all => all.map(section => section.id)")


@pytest.mark.parametrize("kind", SOURCES)
def test_report_begins_with_verdict_and_reasons(open_report, tmp_path_factory, kind):
    project = get_completed_project(tmp_path_factory, *SOURCES[kind])
    page = open_report(project.output_directory, 340)
    expect(page.locator(".badge")).to_have_text("Failed" if kind == "failed" else "Passed")
    reasons = project.result.summary["validate"]["reasons"]
    expect(page.locator(".reasons li")).to_have_text([text.replace("`", "") for text in reasons])
    expect(page.locator("#hardware")).to_contain_text("No board was used")
    expect(page.locator("#flashing")).to_be_in_viewport()
    closed_loop = ["loop", "margins"] if kind == "mpc" else []
    assert get_section_ids(page) == [*closed_loop, "policy", "rank", "size", "target", "method"]
    assert page.locator("#policy img").count() == 4
    page.get_by_role("link", name="Target").click()
    expect(page.locator("#target h2")).to_be_in_viewport()
    expect(page.locator("#target")).to_contain_text(
        str(project.result.summary["export"]["instructions"])
    )


def test_report_shows_transient_metrics(open_report, pendulum):
    metrics = mpc2c.Result.load(pendulum.output_directory).summary["validate"]
    row = open_report(pendulum.output_directory).locator("#transients tr").last
    expect(row).to_contain_text("RMS effort, torque (N m)")
    efforts = [metrics[key]["torque"] for key in ("control_effort", "mpc_control_effort")]
    expect(row.locator("td")).to_have_text([f"{effort:.3g}" for effort in efforts])


def test_dial_matches_validation_rollout(open_report, tmp_path_factory):
    output_directory = get_completed_project(tmp_path_factory, PENDULUM, "run").output_directory
    angles = np.load(output_directory / "validation.npz")["run_inputs"][0, :, 0]
    page = open_report(output_directory)
    slider, bob = page.get_by_role("slider"), page.locator("g[data-controller=integer] circle")

    def get_center(element):
        box = element.bounding_box()
        return np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])

    for frame in (0, 5):
        slider.fill(str(frame))
        left, up = get_center(page.locator(".pivot")) - get_center(bob)
        assert np.arctan2(left, up) == pytest.approx(angles[frame], abs=2e-3)
    assert abs(angles[0] - angles[5]) > 0.01
    page.get_by_role("button", name="Play").click()
    expect(slider).not_to_have_value("5")
    page.get_by_role("button", name="Pause").click()
    expect(page.get_by_role("button")).to_have_text("Play")


def test_report_renders_when_all_rollouts_diverge(open_report, pendulum, monkeypatch):
    def read_negated_network(output_directory):
        network = read_float_network(output_directory)
        (gain,) = network.layers
        return replace(network, layers=(replace(gain, weight=-gain.weight),))

    read_float_network = host.read_float_network
    monkeypatch.setattr(host, "read_float_network", read_negated_network)
    (pendulum.output_directory / "integer.json").unlink()
    result = pendulum.run("validate")
    assert result.summary["validate"]["settled"] <= 1  # the rollout from the set point
    page = open_report(pendulum.output_directory, 340)
    expect(page.locator(".badge")).to_have_text("Failed")
    causes = [f"{c['finding']}." for c in result.summary["validate"]["checks"] if not c["passed"]]
    assert sorted(page.locator(".failure li").all_inner_texts()) == sorted(causes)
    expect(page.locator(".rollout.worst .plot")).to_have_count(3)
    expect(page.locator(".rollout.worst")).to_be_visible()
    expect(page.locator("#failures img")).to_have_count(1)


def test_report_shows_findings_when_rank_check_stops_pipeline(open_report, tmp_path):
    source = PROGRAM.replace("(x - GAIN * a - b) ** 2", "ca.fmax(x - a - b, 0) ** 4")
    project = create_project(tmp_path, source)
    result = project.run(samples=2_500)
    page = open_report(project.output_directory, 340)
    assert get_section_ids(page) == ["rank", "method"]
    expect(page.locator(".badge")).to_have_text("Failed")
    (finding,) = result.summary["check"]["findings"]
    expect(page.locator(".failure li")).to_contain_text(finding["message"])
    expect(page.locator(".failure .remedy")).to_contain_text(finding["advice"])
    expect(page.locator("#flashing")).to_contain_text("no validated network")
    assert page.locator("#rank img").count() == 1


def test_single_input_network_is_plotted_as_curves(open_report, tmp_path):
    (tmp_path / "net.onnx").write_bytes(to_onnx(create_random_network((1, 8, 5), "tanh")))
    assert mpc2c.convert(tmp_path / "net.onnx", output=tmp_path / "out", target="native").passed
    page = open_report(tmp_path / "out")
    assert get_section_ids(page) == ["policy", "target", "method"]
    expect(page.locator("#policy figcaption").first).to_contain_text("both")
    expect(page.locator("#policy")).to_contain_text("2 further outputs are not drawn")
