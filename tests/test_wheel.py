import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
WHEEL_PATHS = {
    "host/mpc2c": "mpc2c",
    "firmware": "mpc2c/_assets/firmware",
    "models": "mpc2c/_assets/models",
    "platformio.ini": "mpc2c/_assets/platformio.ini",
}


def test_wheel_contains_exactly_the_sources_and_runs_outside_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        actual = {name for name in wheel.namelist() if ".dist-info/" not in name}
    expected = {
        str(Path(wheel_path, path.relative_to(ROOT / source_path)))
        for source_path, wheel_path in WHEEL_PATHS.items()
        for path in [ROOT / source_path, *(ROOT / source_path).rglob("*")]
        if path.is_file() and not {"__pycache__", ".pio"} & set(path.parts)
    }
    assert actual == expected

    script = (
        "from mpc2c.problem.load import load_model;"
        "from mpc2c.target.project import read_static_files;"
        "print(load_model('balance').path, 'platformio.ini' in read_static_files())"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path / "site", text=True
    )
    assert output.split() == [str(tmp_path / "site/mpc2c/_assets/models/balance.py"), "True"]
