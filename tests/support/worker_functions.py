"""What tests/test_workers.py runs in workers."""

import os
import sys


def echo(value):
    print("noise", flush=True)
    if value == "exit":
        sys.exit(3)
    return os.getpid(), value


def spin():
    while True:
        pass


def allocate(size):
    return len(bytes(size))
