"""Runs rdma-core's tests, but for those of XRC, and prints their counts last."""

import os
import random
import resource
import sys
import unittest

from args_parser import parser

parser.parse_args()
import tests  # which reads the arguments


def flatten(suite):
    for test in suite:
        yield from flatten(test) if isinstance(test, unittest.TestSuite) else [test]


class Seeded(unittest.TextTestResult):
    """Some tests pick their flags at random, and skip if the adapter lacks one."""

    def startTest(self, test):
        random.seed(0)
        super().startTest(test)


# On Ethernet, root also gets the tests of raw packet QPs, which the emulator lacks.
if os.path.exists("/sys/class/net/eth0"):
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)
    os.setuid(65534)

found = list(flatten(unittest.defaultTestLoader.loadTestsFromModule(tests)))
chosen = [test for test in found if "xrc" not in test.id().lower()]
result = unittest.TextTestRunner(sys.stdout, verbosity=2, resultclass=Seeded).run(unittest.TestSuite(chosen))
skipped = len({getattr(test, "test_case", test).id() for test, _ in result.skipped})
print("counts:", result.testsRun - skipped, skipped, len(found) - len(chosen))
sys.exit(not result.wasSuccessful())
