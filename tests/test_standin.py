import os

import harness
from tests.contract import KILLER, check_contract
from tests.support import DRAFT


def test_the_stand_in_keeps_the_contract(rig, tmp_path):
    server = harness.load_scenario(rig.write(f"prompt >= {KILLER}", server=DRAFT)).server
    check_contract(server, dict(os.environ), tmp_path / "log")
