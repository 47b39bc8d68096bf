"""The protocol of child processes. Its users test their own limits."""

import contextlib
import os

import pytest
from support import worker_functions as functions

from cogmill.workers.pool import WorkerError, Workers, call_once


def test_a_process_serves_many_calls_whatever_it_prints_and_is_replaced_when_it_ends():
    with contextlib.closing(Workers(functions.echo)) as workers:
        values = [None, "a\nb\ud800", bytes(range(256)) * 4096, {"a": [1.5]}]
        pid, _ = workers.call(0)
        assert pid != os.getpid() and [workers.call(value) for value in values] == [(pid, value) for value in values]
        with pytest.raises(WorkerError, match="exited with status 3"):
            workers.call("exit")
        assert workers.call(1)[0] != pid


def test_a_failure_says_which_limit_was_passed():
    with pytest.raises(WorkerError) as slow:
        call_once(functions.spin, cpu_seconds=0.05)
    with pytest.raises(WorkerError) as large:
        call_once(functions.allocate, 2**30, mebibytes=256)
    assert [(error.timed_out, error.out_of_memory) for error in (slow.value, large.value)] == [(1, 0), (0, 1)]
