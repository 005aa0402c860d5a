"""CPU time to read and quantize converted networks, and their error against onnxruntime."""

import tempfile
import time
import warnings
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn

from mpc2c.integer.quantize import quantize
from mpc2c.network.onnx_read import read_onnx
from mpc2c.validation.accuracy import validate_conversion

NETWORKS = [
    ((4, 16, 16, 1), nn.ReLU),
    ((3, 650, 3), nn.Sigmoid),
    ((12, 64, 64, 64, 4), nn.Tanh),
    ((32, 256, 256, 8), nn.LeakyReLU),
]


def export_random_network(path, sizes, activation):
    layers = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), activation())][:-1]
    for layer in layers[::2]:
        nn.init.kaiming_normal_(layer.weight)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(nn.Sequential(*layers), (torch.zeros(1, sizes[0]),), path, dynamo=False)


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"{'network':32}{'read, s':>10}{'quantize, s':>13}{'max error':>13}")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "net.onnx")
        for sizes, activation in NETWORKS:
            export_random_network(path, sizes, activation)
            start_time = time.process_time()
            network = read_onnx(path, [(-2, 2)])
            read_end_time = time.process_time()
            quantized = quantize(network)
            end_time = time.process_time()
            max_error = validate_conversion(path, quantized).metrics["worst_error"]
            name = f"{'-'.join(map(str, sizes))} {activation.__name__}"
            read_s, quantize_s = read_end_time - start_time, end_time - read_end_time
            print(f"{name:32}{read_s:10.2f}{quantize_s:13.2f}{max_error:13.3%}")
