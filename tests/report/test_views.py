"""Each kind of report, from hand-made data, on narrow, dark and printed pages, and its player."""

import base64
import re
import zlib
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache, partial

import numpy as np
import pytest
from playwright.sync_api import expect

from mpc2c.report.page import StageSummary, render_report
from mpc2c.report.player import PLOT_SIZE, build_player
from support import reports

MARKUP_TEXT = "</script><b id=injected>$\\frac{$ & 角"
COLLECTION_TIME = datetime.now(UTC).replace(second=0, microsecond=0)
FACTORIES = {
    "passed": partial(reports.create_mpc_data, passed=True, state="angle", unit="rad"),
    "failed": partial(reports.create_mpc_data, passed=False),
    "program": partial(reports.create_accuracy_data, "program", passed=False),
    "converted": partial(reports.create_accuracy_data, "network", passed=True),
    "unvalidated": reports.create_unvalidated_data,
}
GET_BOX = "element => element.getBoundingClientRect().toJSON()"
GET_TEXT_COLORS = """() => [...document.body.querySelectorAll("*")]
    .filter((element) => element.checkVisibility() && [...element.childNodes].some(
        (node) => node.nodeType === Node.TEXT_NODE && node.data.trim()))
    .map((element) => {
        let parent = element;
        while (getComputedStyle(parent).backgroundColor === "rgba(0, 0, 0, 0)")
            parent = parent.parentElement;
        return [getComputedStyle(element).color, getComputedStyle(parent).backgroundColor];
    })"""


@cache
def get_data(kind):
    return FACTORIES[kind]()


@cache
def get_html(kind):
    return render_report(get_data(kind))


@pytest.fixture
def show_report(open_report, tmp_path):
    """Return a function that opens a kind of report, or the one for a `ReportData`."""

    def open_page(source, **view):
        html = get_html(source) if isinstance(source, str) else render_report(source)
        (tmp_path / "report.html").write_text(html, encoding="utf-8")
        return open_report(tmp_path, **view)

    return open_page


def parse_color(text):
    return tuple(map(int, re.findall(r"\d+", text)[:3]))


def get_backgrounds(page, selector):
    script = "all => all.map(element => getComputedStyle(element).backgroundColor)"
    return set(map(parse_color, page.locator(selector).evaluate_all(script)))


def compute_luminance(color):
    """Return WCAG 2's relative luminance."""
    channels = np.array(color) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    return linear @ [0.2126, 0.7152, 0.0722]


def list_pdf_fill_colors(pdf):
    streams = re.findall(rb"/FlateDecode[^>]*>> stream\n(.*?)\nendstream", pdf, re.DOTALL)
    content = b"".join(map(zlib.decompress, streams))
    fills = re.findall(rb"([\d.]+) ([\d.]+) ([\d.]+) rg\b", content)
    return {tuple(round(255 * float(channel)) for channel in fill) for fill in fills}


def read_svg(image):
    return base64.b64decode(image.get_attribute("src").split(",")[1]).decode()


@pytest.mark.parametrize(("width", "color_scheme"), [(340, "light"), (1200, "dark")])
@pytest.mark.parametrize("kind", FACTORIES)
def test_text_is_legible_and_fits_the_page(show_report, kind, width, color_scheme):
    page = show_report(kind, width=width, color_scheme=color_scheme)
    (background,) = get_backgrounds(page, "body")
    assert (compute_luminance(background) < 0.1) == (color_scheme == "dark")
    for colors in set(map(tuple, page.evaluate(GET_TEXT_COLORS))):
        darker, lighter = sorted(compute_luminance(parse_color(color)) for color in colors)
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, colors
    expect(page.locator(".badge")).to_be_in_viewport()
    expect(page.locator("#flashing")).to_be_in_viewport()


@pytest.mark.parametrize("kind", FACTORIES)
def test_default_print_keeps_the_colors_of_the_verdict_and_the_bars(show_report, kind):
    page = show_report(kind, width=680, color_scheme="dark", media="print")
    assert get_backgrounds(page, "body") == {(255, 255, 255)}
    # Charts and text use the same colors, so give the backgrounds alone one that nothing else has.
    for index, selector in enumerate((".badge", ".bar i", ".dot::before")):
        page.add_style_tag(content=f"{selector} {{ background: rgb(1, 2, {index}) !important }}")
    expected = {
        (1, 2, i)
        for i, name in enumerate(("badge", "bar", "dot"))
        if page.query_selector(f".{name}")
    }
    assert (1, 2, 0) in expected
    assert expected <= list_pdf_fill_colors(page.pdf(print_background=False))


def test_print_shows_the_selected_and_the_worst_rollout(show_report):
    page = show_report("passed", media="print")
    expect(page.locator(".rollout:visible b")).to_contain_text(["center", "Worst"])
    expect(page.locator(".rollout:visible")).to_have_count(2)
    expect(page.locator(".controls")).to_be_hidden()


@pytest.mark.parametrize(
    ("kind", "verdict", "flashing", "evidence", "hardware"),
    [
        ("passed", "Passed", "will flash it", "closed loop with your model", "emulated LX6"),
        ("failed", "Failed", "not be flashed", "uncertain constants", "no test of the firmware"),
        ("program", "Failed", "not be flashed", "No closed loop", "no test of the firmware"),
        ("converted", "Passed", "will flash it", "No closed loop", "emulated LX6"),
        ("unvalidated", "Not validated", "no validated", "No network was tested", "no test"),
    ],
)
def test_header_states_what_the_verdict_means(
    show_report, kind, verdict, flashing, evidence, hardware
):
    page = show_report(kind)
    expect(page.locator(".badge")).to_have_text(verdict)
    expect(page.locator(".scope dd")).to_contain_text([flashing, evidence, hardware])
    expect(page.locator("#hardware")).to_contain_text("No board was used")
    date = datetime.fromisoformat(page.locator("time").get_attribute("datetime"))
    assert COLLECTION_TIME <= date <= datetime.now(UTC)


def test_unvalidated_report_gives_its_reason(show_report):
    page = show_report("unvalidated")
    expect(page.locator(".caution")).to_contain_text(["after the check stage", "rank check fails"])


def test_proof_states_a_constant_condition_in_words(show_report):
    conditions = show_report("unvalidated").locator("ul.formulas li")
    expect(conditions).to_have_text([re.compile("^not met: .* is 0$"), "a + 2 > 0"])


def test_forced_flash_and_mismatch_on_a_board_are_stated(show_report):
    data, reason = get_data("program"), "the target differs on 3 inputs"
    hil = reports.HIL | {"target": "esp32", "mismatches": 3}
    reasons = [*data.summary["reasons"], reason]
    summary = data.summary | {"flash": {"port": "COM3"}, "hil": hil, "reasons": reasons}
    stages = [*data.stages, StageSummary("verify", "3 mismatches", [reason], 1)]
    page = show_report(replace(data, summary=summary, stages=stages, quantized_network=None))
    expect(page.locator("#flashing")).to_contain_text("flashed through COM3, with --force")
    expect(page.locator("#hardware")).to_contain_text("tested on an ESP32 board")
    expect(page.locator(".failure").last).to_contain_text(f"{reason}. Remedy: do not use")


def test_failures_are_listed_with_their_remedies(show_report):
    page = show_report("failed")
    expect(page.locator(".failure")).to_have_text(
        [
            f"Its cost ratio is 1.4.Its rollouts. Remedy: {reports.RETRAIN}.",
            "Its delay margin. Remedy: try another seed.",
        ]
    )
    expect(page.locator("#passed-checks li")).to_have_text(["The MPC is stable."])
    expect(page.locator(".tiles .bad dt")).to_have_text(["Not settled", "Cost"])


@pytest.mark.parametrize("kind", ["passed", "failed"])
def test_size_section_separates_the_search_target_from_the_limit(show_report, kind):
    page = show_report(kind)
    expect(page.locator(".tiles")).to_contain_text("1.10 is allowed")
    size = page.locator("#size")
    expect(size).to_contain_text("is 1.03. That is stricter than validation's limit of 1.10")
    expect(size).not_to_contain_text("allowed")
    expect(size.locator(".chosen")).to_contain_text("missed")
    expect(size.locator(".chosen")).to_contain_text(f"was exported. It {kind} validation.")
    expect(size).to_contain_text("the exported kernel takes 110")


def test_cost_chart_labels_the_highest_ratio_and_its_initial_state(show_report):
    page, arrays = show_report("failed"), get_data("failed").validation
    svg = read_svg(page.locator("#costs img"))
    assert f">highest: {reports.WORST_RATIO}.000<" in svg and ">100<" in svg
    position, speed = arrays["starts"][reports.WORST_ROW]
    expect(page.locator("#costs .note")).to_have_text(
        f"The highest ratio, 90.000, is from position = {position:.4g} m, "
        f"speed = {speed:.4g} m/s, mass = {arrays['constants'][reports.WORST_ROW, 0]:.4g}."
    )


def test_failures_are_located_in_the_regions_of_uncertain_constants(show_report):
    page = show_report("failed")
    expect(page.locator(".constant .bars")).to_have_text(
        [
            "1 to 1.25 0 of 10 0 of 10",
            "1.25 to 1.5 0 of 10 0 of 10",
            "1.5 to 1.75 0 of 10 0 of 10",
            "1.75 to 2 10 of 10 0 of 10",
        ]
    )
    assert any(">mass<" in read_svg(image) for image in page.locator("#failures img").all())
    expect(show_report("passed").locator("#failures")).to_have_count(0)


def test_margins_and_times_have_physical_units(show_report):
    page = show_report("failed")
    expect(page.locator(".margin.bad")).to_contain_text("10 ms 40 ms required: 20 ms")
    bar, level, required = (
        page.locator(f".margin.bad {s}").first.bounding_box() for s in (".bar", "i", "b")
    )
    assert level["width"] / bar["width"] == pytest.approx(10 / 160, abs=0.01)
    assert (required["x"] - bar["x"]) / bar["width"] == pytest.approx(20 / 160, abs=0.01)
    cells = page.locator("#sensor-margins tr").last.locator("> *")
    expect(cells).to_have_text(["noise of speed (m/s)", "0.04", "0.05", "0.025"])
    expect(page.locator(".tiles")).to_contain_text("0.5 µs of the 20 ms control period")
    expect(page.locator("#target")).to_contain_text("20 ms, of which a step takes 0.0025%")


@pytest.mark.parametrize("kind", ["passed", "failed"])
def test_player_switches_rollouts_and_shows_both_controllers_at_the_cursor(show_report, kind):
    page, arrays = show_report(kind), get_data(kind).validation
    expect(page.locator(".dial")).to_have_count(int(kind == "passed"))
    expect(page.locator(".rollout:visible")).to_contain_text(
        "center" if kind == "passed" else "Worst"
    )
    for row, frame in ((1, 10), (0, 30)):
        page.get_by_role("combobox").select_option(index=row)
        page.get_by_role("slider").fill(str(frame))
        expected = np.transpose(
            [
                np.r_[arrays[f"{p}run_inputs"][row, frame], arrays[f"{p}run_outputs"][row, frame]]
                for p in ("", "mpc_")
            ]
        ).ravel()
        for parent in (".instruments", ".rollout:visible"):
            texts = page.locator(f"{parent} output").all_inner_texts()
            assert list(map(float, texts)) == pytest.approx(expected, abs=1e-3)
        plot = page.locator(".rollout:visible svg").first
        curve, cursor = (plot.locator(s).evaluate(GET_BOX) for s in (".network", ".cursor"))
        fraction = (cursor["x"] - curve["x"]) / curve["width"]
        assert fraction == pytest.approx(frame / (reports.STEP_COUNT - 1), abs=0.005)
    plot.click()
    expect(page.get_by_role("slider")).to_have_value(str(reports.STEP_COUNT // 2))


def test_player_shows_a_diverging_rollout_beside_the_mpc(show_report):
    page = show_report("failed")
    page.get_by_role("slider").fill("35")
    plot = page.locator(".rollout:visible .plot").first
    expect(plot.locator("figcaption")).to_contain_text("position (m), partly off scale")
    expect(plot.locator("output").first).to_have_text("diverged")
    assert plot.locator("path.exact").evaluate("path => path.getBBox().height") > PLOT_SIZE / 20


def test_long_curve_keeps_a_spike_of_one_step():
    data = get_data("passed")
    arrays = {
        name: np.zeros((3, 5_000, values.shape[2])) if values.ndim == 3 else values
        for name, values in data.validation.items()
    }
    arrays["run_outputs"][0, 1_234] = 1
    path = build_player(data.mpc, arrays, []).rollouts[0].plots[2].curves["integer"]
    heights = list(map(int, re.findall(r"V(\d+)", path)))
    assert len(heights) < 1_300 and np.ptp(heights) > 0.8 * PLOT_SIZE


def test_names_and_units_are_escaped(show_report):
    data = reports.create_mpc_data(passed=False, unit=f"{MARKUP_TEXT}\x07")
    page = show_report(replace(data, summary=data.summary | {"model": "<i>&"}), width=340)
    assert page.locator("#injected").count() == 0
    expect(page.locator("h1")).to_contain_text("<i>&")
    for selector in (".gauge", ".rollout:visible .plot", "#sensor-margins", "#comparison"):
        expect(page.locator(selector).first).to_contain_text(MARKUP_TEXT)
    assert "&lt;b id=injected&gt;$\\frac{$" in read_svg(page.locator("#failures img").first)
