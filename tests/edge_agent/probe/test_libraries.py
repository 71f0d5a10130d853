from tests.edge_agent.probe.test_interpreter_bugs import run


def test_a_probe_of_another_release_gets_its_own_library_and_the_same_release_reuses_it():
    code = """
from probe.native import libraries
first, again = (libraries.load("allocation_hooks", holds_gil=True)._handle for _ in range(2))
libraries.DIGEST = "0" * 16
assert first == again != libraries.load("allocation_hooks", holds_gil=True)._handle
"""
    assert run(code) == (0, "")
