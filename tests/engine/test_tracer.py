import subprocess
import sys

KILLED_AT_ONCE = """
import os, signal
from htpforge.engine.execute import tracer

follower = tracer.Tracer()
tracer.prctl = lambda *_: os.kill(os.getpid(), signal.SIGKILL)  # The first thing that a child does.
follower.expect({"root": "/", "declared": [], "ignored": [], "search": None, "command": ""})
if (child := os.fork()) == 0:
    follower.join()
os.waitpid(child, 0)
print(follower.report())
"""


def test_a_task_that_is_killed_as_it_starts_leaves_nobody_waiting():
    assert subprocess.check_output([sys.executable, "-c", KILLED_AT_ONCE], text=True, timeout=60) == "{}\n"
