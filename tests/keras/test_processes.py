import pytest

from tests.cluster.launch import launch


@pytest.mark.slow
@pytest.mark.timeout(480)
def test_two_processes_train_predict_and_save_one_model(tmp_path):
    for code, log in launch(["-m", "tests.keras.worker", tmp_path], {"worker": 2}, tmp_path):
        assert code == 0, log


@pytest.mark.timeout(480)
def test_processes_feed_keras_their_own_data_or_one_source(tmp_path):
    for code, log in launch(["-m", "tests.keras.data_worker"], {"worker": 2}, tmp_path):
        assert code == 0, log
