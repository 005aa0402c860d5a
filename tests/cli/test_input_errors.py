import pytest

from mpc2c.files import ASSET_ROOT
from support.runs import PENDULUM


@pytest.mark.parametrize(
    ("old", "new", "expected_text"),
    [
        ("problem =", "controller =", "no `problem`"),
        ("sin(x.angle)", "sin(x.angel)", "line 5"),
        ('{"angle": x.rate,', '{"angel": x.rate,', "angel"),
        ('"angle": x.rate, ', "", "'angle'"),
        ("(-0.1, 0.1)", "(0.1, -0.1)", "'angle'"),
        ("dt=0.02", "dt=0", "dt"),
        ("horizon=15", "horizon=10**9", "horizon"),
        ("sin(x.angle)", "(x.angle - 5) ** 0.5", "'rate'"),
        ("sin(x.angle)", "float('nan')", "'rate'"),
        ("def dynamics(x, u):", "def dynamics(x, u)", "line 4"),
        ("from casadi import sin", "from math import sin", "math"),
        ("from casadi import sin", "import no_such_module", "line 1"),
    ],
)
def test_model_file_error_is_reported_before_any_stage(run_cli, tmp_path, old, new, expected_text):
    (tmp_path / "model.py").write_text(PENDULUM.replace(old, new))
    status, text = run_cli("run", "model.py")
    assert status == 2
    assert text.startswith("error: model.py") and expected_text in text
    assert len(text.splitlines()) == 1
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("run nowhere.py", "swingup"),
        ("run model", "did you mean model.py"),
        ("run model.py -o a$b", "no $ in it"),
        ("run model.py --seed -1", "--seed"),
        ("run model.py --samples 0", "--samples"),
        ("run model.py --samples 99999999999", "samples"),
        ("run model.py --hidden 16;16", "--hidden"),
        ("run model.py --hidden 99999", "width"),
        ("run model.py --name 2fast", "2fast"),
        ("run model.py --target avr", "--target"),
        ("run model.py --symbols mass", "mass"),
        ("run model.py --data none.csv", "none.csv"),
        ("run model.py --port none", "no such port"),
        ("run model.py -o model.py", "as a directory"),
        ("simulate model.py --start angel=1", "angel"),
        ("simulate model.py --start 1,2,3", "angle, rate"),
        ("simulate model.py --start angle=nan", "angle"),
        ("simulate model.py --start angle", "--start"),
        ("simulate model.py --controller best", "best"),
        ("simulate model.py --steps 999999999", "--steps"),
        ("simulate p2", "only an MPC"),
        ("convert none.onnx --range=0:1", "none.onnx"),
        ("convert model.py --range=0:1", "model.py"),
        ("convert model.py --range=0..1", "--range"),
    ],
)
def test_bad_option_is_reported_before_any_stage(run_cli, tmp_path, arguments, expected_text):
    (tmp_path / "model.py").write_text(PENDULUM)
    status, text = run_cli(*arguments.split())
    assert status == 2
    assert expected_text in text and "unexpected" not in text
    assert [path.name for path in tmp_path.iterdir()] == ["model.py"]


def test_utf_16_model_file_is_rejected(run_cli, tmp_path):
    (tmp_path / "model.py").write_text(PENDULUM, encoding="utf-16")
    status, text = run_cli("run", "model.py")
    assert status == 2 and "UTF-8" in text


def test_rig_with_another_variable_name_is_rejected(run_cli, tmp_path):
    text = (ASSET_ROOT / "models/swingup.py").read_text()
    (tmp_path / "model.py").write_text(text.replace("rig = Rig(", "bench = Rig("))
    status, text = run_cli("run", "model.py")
    assert status == 2 and "add `rig = bench`" in text


def test_internal_error_shows_a_traceback_only_on_request(run_cli, monkeypatch):
    monkeypatch.setattr("mpc2c.pipeline.api.run", lambda **_: 1 / 0)
    status, text = run_cli("run", "balance")
    assert status == 2
    assert "ZeroDivisionError" in text and "Traceback" not in text
    monkeypatch.setenv("MPC2C_TRACEBACK", "1")
    with pytest.raises(ZeroDivisionError):
        run_cli("run", "balance")
