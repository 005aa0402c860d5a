"""Regenerate `firmware/generated`, the swing-up controller that a clone of the repository flashes.

Usage: python firmware/regenerate.py [RUN_DIRECTORY]

With the directory of a validated `mpc2c run swingup`, that run's controller is shipped.
"""

import shutil
import sys

from mpc2c import Result
from mpc2c.codegen.library import export
from mpc2c.files import ASSET_ROOT, write_atomically
from mpc2c.integer.network import IntegerNetwork
from mpc2c.problem.load import load_model
from mpc2c.target.project import GENERATED_DIRECTORY, generate_sources

ONNX_PATH = ASSET_ROOT / "models" / "swingup.onnx"
INTEGER_JSON_PATH = f"{GENERATED_DIRECTORY}/integer.json"


def generate_files(network: IntegerNetwork) -> dict[str, str]:
    model = load_model(ONNX_PATH.with_suffix(".py"))
    sources = generate_sources(export(network), network, "policy", model.problem, model.rig)
    return {**sources, INTEGER_JSON_PATH: network.to_json()}


if __name__ == "__main__":
    network = IntegerNetwork.from_json((ASSET_ROOT / INTEGER_JSON_PATH).read_text())
    if len(sys.argv) > 1:
        result = Result.load(sys.argv[1])
        if not result.summary.get("validate", {}).get("passed"):
            sys.exit(f"the controller in {result.folder} has not passed validation")
        network = result.controller
        shutil.copy(result.folder / "policy.onnx", ONNX_PATH)
    files = generate_files(network)
    shutil.rmtree(ASSET_ROOT / GENERATED_DIRECTORY, ignore_errors=True)
    for path, text in files.items():
        write_atomically(ASSET_ROOT / path, text)
        print(path)
