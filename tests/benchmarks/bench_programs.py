"""Report the trained network, its maximum error and the training CPU time for several programs."""

import sys
import time

import casadi as ca
import numpy as np

from mpc2c import Program, load_model
from mpc2c.integer.quantize import quantize
from mpc2c.sampling.sample import generate_samples
from mpc2c.training.train import train_network
from mpc2c.validation.accuracy import validate_accuracy


def build_program(variable_count, input_count, region, define_nlp):
    opti = ca.Opti()
    x, d = opti.variable(variable_count), opti.parameter(input_count)
    cost, constraints = define_nlp(x, d)
    opti.minimize(cost)
    opti.subject_to(constraints)
    opti.set_initial(x, 0.6)
    return Program(opti, {"d": (d, region)}, {"x": x})


def define_disc(x, d):
    return ca.sumsqr(x - d), [ca.sumsqr(x) <= 1]


def define_simplex(x, d):
    return ca.sumsqr(x - d), [x >= 0, ca.sum1(x) == 1]


def define_water_filling(x, d):
    return -ca.sum1(ca.log(x + d[:3])), [x >= 0, ca.sum1(x) == d[3]]


def define_arm(x, d):
    end_effector = ca.vertcat(ca.sum1(ca.cos(ca.cumsum(x))), ca.sum1(ca.sin(ca.cumsum(x))))
    return ca.sumsqr(x), [end_effector == d, x[1:] >= 0.05]


def define_allocation(x, d):
    effectiveness = np.array([[1, 1, 0, 0.3], [0, 0.2, 1, 1], [0.5, -0.5, 0.8, -0.8]])
    return ca.sumsqr(effectiveness @ x - d) + 0.05 * ca.sumsqr(x), [x >= -1, x <= 1]


PROGRAMS = {
    "p2": lambda: load_model("p2").problem,
    "arm": lambda: build_program(3, 2, (0.5, 1.8), define_arm),
    "water": lambda: build_program(3, 4, (0.2, 2), define_water_filling),
    "disc": lambda: build_program(2, 2, (-2, 2), define_disc),
    "simplex": lambda: build_program(5, 5, (0, 1), define_simplex),
    "allocation": lambda: build_program(4, 3, (-2, 2), define_allocation),
}

if __name__ == "__main__":
    print(f"{'program':12}{'network':28}{'instructions':>13}{'max error':>13}{'training, s':>13}")
    for name in sys.argv[1:] or PROGRAMS:
        problem = PROGRAMS[name]()
        samples = generate_samples(problem)
        start = time.process_time()
        result = train_network(problem, samples)
        seconds = time.process_time() - start
        quantized = quantize(
            result.network, result.calibration_inputs, tolerance=result.quantization_tolerance
        )
        max_error = validate_accuracy(problem, quantized).metrics["worst_error"]
        (chosen,) = [candidate for candidate in result.candidates if candidate.chosen]
        shape = f"{'-'.join(map(str, chosen.sizes))} {chosen.activation}"
        print(
            f"{name:12}{shape:28}{chosen.instructions:13}{max_error:13.2%}{seconds:13.1f}",
            flush=True,
        )
