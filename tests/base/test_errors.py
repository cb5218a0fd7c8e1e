"""An error keeps its cure apart from its problem."""

import pickle

from harness.base.errors import UntestableError
from harness.runtime.checkup import Item


def test_the_doctor_shows_a_cure_by_itself_even_where_the_problem_has_a_semicolon():
    error = UntestableError("ssh said: no route; giving up", cure="check the address")
    assert str(error) == "ssh said: no route; giving up; check the address"
    assert Item.of_error("node", error) == Item("problem", "node", "ssh said: no route; giving up", "check the address")


def test_an_error_keeps_its_cure_on_the_way_from_another_process():
    error = pickle.loads(pickle.dumps(UntestableError("it is full", cure="empty it")))
    assert (str(error), error.problem, error.cure) == ("it is full; empty it", "it is full", "empty it")
