"""Only a function that can have no effect is called out of turn."""

import logging
import math
import random
from argparse import Namespace
from functools import partial

import numpy
import pytest

from trialyard.trials.pure_functions import is_pure

args, seen, logger = Namespace(warmup=5), [], logging.getLogger()


def noted(step):
    seen.append(step)
    return step


def through(helper, step):
    return helper(step)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (lambda step: min(1.0, float(step) / args.warmup), True),
        (lambda step: math.cos(math.pi * step) + numpy.cos(step), True),
        (partial(through, math.sqrt), True),
        (partial(through, noted), False),
        (noted, False),
        (lambda step: noted(step) / 2, False),
        (lambda step, helper=noted: helper(step), False),
        (lambda step: step * random.random(), False),
        (lambda step: step * numpy.random.default_rng().random(), False),
        (lambda step: logger.log(10, step) or math.log(step), False),
        (lambda step: print(step) or 1, False),
    ],
)
def test_a_function_with_effects_is_told_from_arithmetic(rule, expected):
    assert is_pure(rule) == expected
