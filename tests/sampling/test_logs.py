import csv
import os
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

import mpc2c
from mpc2c.errors import InputError
from mpc2c.files import format_csv_header
from mpc2c.problem.load import load_model
from mpc2c.sampling.log_labels import log_labels
from mpc2c.sampling.logs import MAX_LOG_BYTES, Log, read_log
from mpc2c.signals import Signal
from mpc2c.solve import get_solver

PROBLEM = SimpleNamespace(
    inputs=(Signal("angle", "rad"), Signal("p[0]")), outputs=(Signal("torque", "N m"),)
)
HEADER, FIRST_ROW, SECOND_ROW = "time,angle,p[0],torque\n", "0,0.5,-2,1e-3\n", "1,-1.25,1234,0\n"
CLEAN = HEADER + FIRST_ROW + SECOND_ROW


def parse_log(tmp_path, content, problem=PROBLEM):
    path = tmp_path / "log.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_log(path, problem)


def format_lines(template):
    return "".join(template.format(line) for line in CLEAN.splitlines())


CSV_DIALECTS = {
    "clean": CLEAN,
    "no_last_newline": CLEAN.rstrip(),
    "windows": "\ufeff" + format_lines("{}\r\n"),
    "old_mac": format_lines("{}\r"),
    "doubled_line_ends": format_lines("{}\r\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": CLEAN.replace(",", "    "),
    "padded": CLEAN.replace(",", " , "),
    "european": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
    "quoted_decimal_commas": format_lines('"{}"\n').replace(",", '","').replace(".", ","),
    "title_and_empty_cells": "Run 3,,,,\n\n" + format_lines("{},\n") + ",,,,\n",
    "boot_text": b'ets Jun  8 2016\n\xff\xfe"\x00rst:0x1 (POWERON_RESET),boot\n' + CLEAN.encode(),
    "arduino_monitor": format_lines("12:34:56.789 -> {}\n"),
    "platformio_monitor": format_lines("12:34:56.789 > {}\n"),
    "numpy_savetxt": "# " + CLEAN + "# end\n",
    "error_in_unused_column": HEADER + "#N/A" + FIRST_ROW[1:] + SECOND_ROW,
    "joined_logs": HEADER + FIRST_ROW + HEADER + SECOND_ROW,
    "units_and_capitals": "t,Angle [rad],p[0] (m),TORQUE (N·m)\n" + FIRST_ROW + SECOND_ROW,
    "other_order_and_notes": 'torque,note,p[0],angle\n1e-3,"a,\nb",-2,.5\n0,,1234,-1.25\n',
    "typeset_minus": CLEAN.replace(",-", ",\N{MINUS SIGN}"),
}


@pytest.mark.parametrize("name", CSV_DIALECTS)
def test_csv_dialect_parses_to_same_values(tmp_path, name):
    log = parse_log(tmp_path, CSV_DIALECTS[name])
    assert log.inputs.tolist() == [[0.5, -2], [-1.25, 1234]]
    assert log.outputs.tolist() == [[1e-3], [0]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: found no header"),
        (FIRST_ROW + SECOND_ROW, "line 1: found no header.* angle, p.0., torque"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("title\n" + CLEAN.replace("torque", "force"), "line 2: the header has no column torque"),
        (CLEAN.replace("time", "angle"), "line 1: several columns are named angle"),
        (CLEAN.replace("angle", "angle [deg]"), "line 1: the column angle is in deg"),
        (CLEAN.replace("torque", "torque (mN m)"), "line 1: the column torque is in mN m"),
        (HEADER, "no rows follow"),
        (HEADER + "# " + FIRST_ROW + "#" + SECOND_ROW, r"every row .* starts with #.*\(2 rows"),
        (CLEAN + "2,0.1,3", "line 4: 3 fields"),
        (HEADER + "0,0,5,-2,1\n", "line 2: 5 fields"),
        (HEADER + FIRST_ROW + "\nBrownout detector was triggered\n", "line 4: 1 fields.*Brownout"),
        (HEADER + "s,rad,,N m\n" + FIRST_ROW, "line 2: angle is 'rad'"),
        (CLEAN + "2,0,,1\n", r"line 4: p\[0\] is empty"),
        (CLEAN + "2,nan,0,1\n", "line 4: angle is 'nan'"),
        (CLEAN + "2,0,0,ovf\n", "line 4: torque is 'ovf'"),
        (CLEAN.encode() + b"2,0.\xff5,0,1\n", "line 4: angle"),
        (CLEAN + '2,0,"1,234",1\n', "line 4: .*decimal mark"),
        (HEADER + '2,0,"1,234",1\n', "line 2: .*decimal mark"),
        ("angle;p[0];torque\n0,5;1.234;0\n", "line 2: .*decimal mark"),
        (HEADER + '0,"1,2,3\n' + SECOND_ROW, "line 2: .*quotation"),
    ],
)
def test_malformed_log_error_names_line(tmp_path, content, message):
    with pytest.raises(InputError, match=f"log.csv: .*{message}"):
        parse_log(tmp_path, content)


def parse_with_units(tmp_path, stated_unit, declared_unit):
    problem = SimpleNamespace(inputs=(Signal("x", declared_unit),), outputs=(Signal("y"),))
    return parse_log(tmp_path, f"x [{stated_unit}],y\n2,3\n", problem)


@pytest.mark.parametrize(
    "spellings",
    [
        ("N m", "N·m", "N⋅m", "N*m", "N.m", "N-m", "Nm", "m N", "kg m^2/s^2"),
        ("rad/s", "rad s^-1", "rad*s**-1", "rad·s⁻¹", "rad s-1", "radians / sec"),
        ("m/s^2", "m/s²", "m/s2", "m/s/s"),
        ("rpm", "RPM", "rev/min"),
        ("deg", "°"),
        ("N m s", "Nms"),
        ("kg m^2", "kgm²"),
        ("ticks s", "ticks·s"),
    ],
    ids=lambda spellings: spellings[0],
)
def test_spellings_of_one_unit_are_accepted(tmp_path, spellings):
    for stated, declared in product(spellings, repeat=2):
        assert parse_with_units(tmp_path, stated, declared).inputs == 2


@pytest.mark.parametrize(
    ("stated", "declared", "remedy"),
    [
        ("deg", "rad", "multiply the column by 0.0174532925,"),
        ("rpm", "rad/s", "multiply the column by 0.104719755,"),
        ("mNm", "N m", "multiply the column by 0.001,"),
        ("Hz", "rad/s", "convert the column,"),
        ("°C", "K", "convert the column,"),
        ("ms^-1", "m/s", "convert the column,"),
        ("mN", "m N", "convert the column,"),
        ("ticks s^-1", "ticks s^1", "convert the column if they differ"),
        ("ticks", "rad", "convert the column if they differ"),
        ("m^9^9^9", "m", "convert the column if they differ"),
        ("(m", "m", "convert the column if they differ"),
    ],
)
def test_different_unit_is_rejected_with_its_remedy(tmp_path, stated, declared, remedy):
    with pytest.raises(InputError, match=remedy):
        parse_with_units(tmp_path, stated, declared)


def test_comment_rows_are_counted(tmp_path):
    log = parse_log(tmp_path, "# title\n" + CLEAN + "# 2,0,0,0\n\n#3,0,0,0\n")
    assert (len(log.inputs), log.comment_count) == (2, 2)


@pytest.mark.parametrize("name", ["=cmd", "+a", "-a", "@a", " =a", "a;=b", '"=a', "a,b", "time"])
def test_written_header_has_no_formula_and_is_read_back(tmp_path, name):
    header = format_csv_header(["time"], [name, "y"], ["cost"])
    for delimiter in ",;":
        cells = next(csv.reader([header], delimiter=delimiter))
        assert not any(cell.strip().startswith(("=", "+", "-", "@")) for cell in cells)
    problem = SimpleNamespace(inputs=(Signal(name),), outputs=(Signal("y"),))
    assert parse_log(tmp_path, header + "0,1,2,3\n", problem).inputs == 1


def test_oversized_or_endless_log_is_rejected_before_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("mpc2c.pipeline.options.hash_file", pytest.fail)
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(MAX_LOG_BYTES + 1)
    os.mkfifo(tmp_path / "pipe.csv")
    for name, message in (("large.csv", "exceeds 200 MB"), ("pipe.csv", "not a regular file")):
        with pytest.raises(InputError, match=message):
            mpc2c.run("p2", tmp_path / "out", until="sample", data=tmp_path / name)


def test_log_that_mostly_disagrees_is_rejected():
    problem = load_model("p2").problem
    inputs = np.random.default_rng(0).uniform(0.5, 2, (20, 3))
    outputs = np.c_[inputs[:, [0, 2]].min(axis=1), inputs[:, 1]]
    outputs[2:] *= -1
    with pytest.raises(InputError, match=r"only 2 of 20 logged rows agree.*\n  line "):
        log_labels(Log(inputs, outputs, np.arange(20)), problem)


def test_unchecked_rows_of_a_faulty_program_log_are_dropped(monkeypatch):
    monkeypatch.setattr("mpc2c.sampling.log_labels.MAX_CHECKED_ROWS", 10)
    inputs = np.random.default_rng(0).uniform(0.5, 2, (30, 3))
    outputs = np.c_[inputs[:, [0, 2]].min(axis=1), inputs[:, 1]]
    outputs[15:] *= -1
    samples, _ = log_labels(Log(inputs, outputs, np.arange(30)), load_model("p2").problem)
    np.testing.assert_allclose(samples.outputs[:, 1], samples.inputs[:, 1], atol=1e-6)


def test_names_differing_only_in_case_stay_distinct(tmp_path):
    problem = SimpleNamespace(inputs=(Signal("m"),), outputs=(Signal("M"),))
    assert parse_log(tmp_path, "M [kg],m [kg]\n1,2\n", problem).inputs == 2
    with pytest.raises(InputError, match="no column M"):
        parse_log(tmp_path, "m\n1\n", problem)


def test_missing_file_error_names_path(tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv: cannot read"):
        read_log(tmp_path / "absent.csv", PROBLEM)


def test_program_mismatch_is_reported_and_replaced(tmp_path):
    problem = load_model("p2").problem
    text = "title\nd1,d2,d3,x1,x2\n0,0,1,0,0\n\n2,2,1,1,2\n1.5,1,1,1.5,1\n1,1,2,1.005,1\n"
    samples, comparison = log_labels(parse_log(tmp_path, text, problem), problem)
    assert (comparison.checked_count, comparison.mismatch_count) == (4, 1)
    assert "line 6: x1 is 1.5, and the solver gives 1" in str(comparison)
    np.testing.assert_allclose(samples.outputs[:, 0], [0, 1, 1, 1.005], atol=1e-6)


def test_mpc_mismatch_is_reported_and_not_replaced():
    problem = load_model("balance").problem
    inputs = problem.setpoint + np.outer([-0.1, 0, 0.1], [1, 0, 0])
    outputs = get_solver(problem).solve(inputs).outputs
    assert log_labels(Log(inputs, outputs, np.arange(3)), problem)[1].mismatch_count == 0
    samples, comparison = log_labels(Log(inputs, -outputs, np.arange(3)), problem)
    assert sorted(mismatch.line for mismatch in comparison.worst_mismatches) == [0, 2]
    np.testing.assert_array_equal(samples.outputs, -outputs)
