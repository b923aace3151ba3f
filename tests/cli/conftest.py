import pytest

from tests.cli.models import Mlp, save
from tf_dtensor_rewrite.cli.main import main


@pytest.fixture
def convert(tmp_path, capsys):
    """Runs the command, which must succeed, and returns its output's path."""

    def convert(source, *flags, name="out"):
        status = main([f"--input={source}", f"--output={tmp_path / name}", "--debug", *flags])
        convert.printed = capsys.readouterr()
        assert status == 0, convert.printed.err
        return tmp_path / name

    return convert


@pytest.fixture
def refusal(tmp_path, capsys):
    """Runs the command, which must fail and write nothing, and returns its one message."""

    def refusal(source, *flags):
        before = sorted(tmp_path.rglob("*"))
        status = main([f"--input={source}", f"--output={tmp_path / 'out'}", "--quiet", *flags])
        (message,) = capsys.readouterr().err.splitlines()
        assert status == 1 and "this is a bug" not in message
        assert sorted(tmp_path.rglob("*")) == before
        return message

    return refusal


@pytest.fixture(scope="session")
def mlp(tmp_path_factory):
    return save(Mlp(), tmp_path_factory.mktemp("mlp"))
