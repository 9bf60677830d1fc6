import gc

import pytest

from chaos.history import FILE_NAME
from chaos.simulation.run import simulate
from coordinator.routing.shard_picker import ShardPicker
from ringyard.cli.main import run


@pytest.fixture
def command(tmp_path, capsys):
    def command(*words):
        status = run(["chaos", "simulate", *words, "--out", str(tmp_path)])
        return status, "".join(capsys.readouterr())

    thresholds = gc.get_threshold()
    yield command
    gc.set_threshold(*thresholds)
    gc.unfreeze()


def test_one_seed_is_saved_and_can_be_checked_again(command, tmp_path):
    assert command("6")[0] == 0
    folder = tmp_path / "simulation-6"
    assert (folder / FILE_NAME).read_bytes() == simulate(6).history.to_bytes()
    assert run(["chaos", "check", str(folder)]) == 0


@pytest.mark.integration
def test_several_processes_report_what_one_does(command, tmp_path):
    status, said = command("1-2", "--jobs", "2")
    assert (status, said) == command("1-2")
    assert status == 0
    assert "2 of 2 seeds passed" in said
    assert not list(tmp_path.iterdir())


def test_failing_seeds_are_named_and_saved(command, tmp_path, monkeypatch):
    monkeypatch.setattr(ShardPicker, "_hear", lambda _self, _gossip: 1 / 0)
    status, said = command("5-6")
    assert status == 1
    assert "seed 6: a replica logged" in said
    assert "ZeroDivisionError" in (tmp_path / "simulation-6" / "replicas.log").read_text()


@pytest.mark.parametrize(
    ("words", "said"),
    [(["9-3"], "rising range"), (["many"], "rising range"), (["--faults", "kill,flood"], "lose-reply, land-late")],
)
def test_bad_input_is_explained(command, words, said):
    status, text = command(*words)
    assert status == 2
    assert said in text
