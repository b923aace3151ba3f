import pytest

from tests.cluster.launch import launch


@pytest.mark.timeout(900)
def test_large_values_travel_in_several_messages(tmp_path):
    for code, log in launch(["-m", "tests.collectives.worker"], {"worker": 2}, tmp_path):
        assert code == 0, log
