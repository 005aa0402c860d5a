"""Golden test of check.json, format 1: stored run directories must stay readable."""

import json

from mpc2c.rank.report import RankReport, format_report

CHECK_JSON = {
    "verdict": "fails",
    "blocks_training": True,
    "samples": 368,
    "findings": [
        {
            "kind": "flat",
            "fails": True,
            "share": 0.25,
            "thin": False,
            "example": {"d": 0.5},
            "points": [[0.5], [0.75]],
            "names": ["x", "y"],
            "undetermined": ["y"],
            "message": "The message.",
            "advice": "The advice.",
        }
    ],
    "margins": {"independence": 0.5, "curvature": 0.0},
    "proof": {
        "proved": False,
        "note": "The note.",
        "active_sets": [{"active": ["cap"], "determinant": "-2*lambda_1", "conditions": ["p1"]}],
        "legend": {"g_1, lambda_1": "the value and multiplier of cap"},
    },
    "conditions": ["p1"],
}


def test_check_json_round_trips_with_the_same_keys_in_the_same_order():
    assert json.dumps(RankReport.from_json(CHECK_JSON).to_json()) == json.dumps(CHECK_JSON)


def test_check_json_keys_load_into_the_matching_fields():
    text = format_report(RankReport.from_json(CHECK_JSON))
    expected = ["determine y", "at 25% of the samples", "The message.", "d=0.5", "do: The advice."]
    expected += ["The note.", "p1 > 0", "{cap}: -2*lambda_1", "g_1, lambda_1: the value"]
    assert [fragment for fragment in expected if fragment not in text] == []
