"""Checkpoint a program's architecture search, as the history of its trained candidates.

The search is deterministic. A resumed one therefore starts from the beginning, takes each recorded
candidate instead of training it again, and reaches the same result as an uninterrupted one.
"""

import json
from dataclasses import asdict
from typing import Any

import numpy as np

from mpc2c.sampling.counterexamples import LabeledPoints
from mpc2c.signals import Array
from mpc2c.training.backprop import Layers, flatten_parameters, unflatten_parameters
from mpc2c.training.options import Candidate, Checkpoint
from mpc2c.training.regression.evaluation import Evaluation, ProgramEvaluator


class SearchHistory:
    def __init__(self, evaluator: ProgramEvaluator, checkpoint: Checkpoint | None) -> None:
        self._evaluator, self._checkpoint = evaluator, checkpoint
        self._arrays: dict[str, Array] = (checkpoint and checkpoint.load()) or {}
        self._entries: list[dict[str, Any]] = json.loads(str(self._arrays.get("entries", "[]")))
        self._index = 0

    def replay_candidate(self, initial_layers: Layers) -> Evaluation | None:
        """Return the next recorded evaluation, and restore the state that followed it.

        Returns None at the end of the history, or if the search has diverged from it.
        """
        if self._index == len(self._entries):
            return None
        entry, evaluator = self._entries[self._index], self._evaluator
        if entry["architecture"] != _describe_architecture(initial_layers):
            return None
        layers = unflatten_parameters(self._arrays[f"parameters_{self._index}"], initial_layers)
        # The dataset only grows, so each earlier one is a prefix of the last.
        dataset = LabeledPoints(self._arrays["inputs"], self._arrays["outputs"])
        evaluator.set_dataset(dataset[: entry["sample_count"]])
        errors = evaluator.task.compute_errors(layers)
        evaluator.task.operation_count = entry["operation_count"]
        evaluator.task.rng.bit_generator.state = entry["rng_state"]
        candidate = Candidate(**entry["candidate"] | {"sizes": tuple(entry["candidate"]["sizes"])})
        self._index += 1
        network = evaluator.build_network(layers)
        return Evaluation(layers, errors, network, entry["quantization_tolerance"], candidate)

    def record_candidate(self, evaluation: Evaluation) -> None:
        """Append `evaluation` and the current state, and save the checkpoint."""
        dataset, task = self._evaluator.dataset, self._evaluator.task
        entry = {
            "architecture": _describe_architecture(evaluation.layers),
            "candidate": asdict(evaluation.candidate),
            "quantization_tolerance": evaluation.quantization_tolerance,
            "sample_count": len(dataset),
            "operation_count": task.operation_count,
            "rng_state": task.rng.bit_generator.state,
        }
        self._entries[self._index :] = [entry]
        self._arrays |= {
            f"parameters_{self._index}": flatten_parameters(evaluation.layers),
            "inputs": dataset.inputs,
            "outputs": dataset.outputs,
            "entries": np.array(json.dumps(self._entries)),
        }
        self._index += 1
        if self._checkpoint:
            self._checkpoint.save(self._arrays)


def _describe_architecture(layers: Layers) -> list[str]:
    return [f"{len(layer.bias)} {layer.activation}" for layer in layers]
