"""A resume keeps a run's history, and every byte of the user's, whatever has been done to the folder."""

import functools
import json
import shutil
from pathlib import Path

import pytest

import cleanpod_utils as utils
import harness
from harness import QUICK, assert_one_curve, contents, series, steps_of

call = functools.partial(harness.call, "sebulba_ppo")
SHORT = f"{QUICK['sebulba_ppo']} --run-dir run"
TABLE = Path("run/metrics.csv")


def lines(change):
    return lambda text: "".join(change(text.splitlines(keepends=True))).encode()


SPELLINGS = {
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ",").encode(),
    "tabs in UTF-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "Windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "one more column": lambda text: text.replace("\n", ",note\n").encode(),
    "sorted by tag": lines(lambda rows: [rows[0], *sorted(rows[1:], key=lambda row: row.split(",")[2])]),
    "a row of the user's at the end": lines(lambda rows: [*rows, "9999,1.000,mine,1\n"]),
    "a changed value": lines(lambda rows: [rows[0], rows[1].rsplit(",", 1)[0] + ",-1\n", *rows[2:]]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_edited_table_is_set_aside_and_the_history_stays_whole(spelling, capsys):
    call(SHORT)
    before = series("run", "losses/entropy")
    TABLE.write_bytes(edited := SPELLINGS[spelling](TABLE.read_text()))
    call("--resume run --total-timesteps 1100")
    assert (
        Path("run/metrics-1.csv").read_bytes() == edited
        and "kept as run/metrics-1.csv" in capsys.readouterr().err
    )
    assert dict(series("run", "losses/entropy")[:-1]) == pytest.approx(dict(before), rel=1e-6)
    assert steps_of("run", "eval/return") == [0, 1024, 1152]
    assert_one_curve("run")


@pytest.mark.parametrize("lost", ["nothing", "metrics.csv", "events.*"])
def test_either_log_is_enough_and_an_untouched_table_stays_as_it_was(lost):
    call(SHORT)
    before = TABLE.read_text()
    for path in Path("run").glob(lost):
        path.unlink()
    call("--resume run --total-timesteps 1100")
    assert_one_curve("run")
    assert not Path("run/metrics-1.csv").exists()
    seconds = [[row.split(",")[1] for row in text.splitlines()] for text in (before, TABLE.read_text())]
    assert seconds[1][: len(seconds[0])] == seconds[0]
    assert lost == "metrics.csv" or TABLE.read_text().startswith(before)


def test_odd_keys_of_info_keep_the_table_whole():
    call(f"{SHORT} --env-id toy_envs:Chatty-v0")
    call("--resume run --total-timesteps 1100")
    assert len(series("run", "env/a b")) == len(series("run", 'env/c,"d"\ne')) == 9
    assert not Path("run/metrics-1.csv").exists()


@pytest.mark.parametrize("flags", ["", "--eval-episodes 0"])
@pytest.mark.parametrize("kept", [(), ("checkpoints",)])
def test_a_folder_without_its_checkpoints_is_refused_untouched(flags, kept):
    call(f"{SHORT} {flags}")
    shutil.rmtree("run/checkpoints")
    for name in kept:
        Path("run", name).mkdir()
    before = contents("run")
    for command in ("--resume run", f"{SHORT} --auto-resume"):
        with pytest.raises(utils.UsageError, match="has no checkpoint to go on from"):
            call(command)
    assert contents("run") == before


def test_a_run_that_died_before_its_first_checkpoint_restarts(monkeypatch):
    flags = """--env-id toy_envs:Faulty-v0 --env-kwargs '{"fault": "raise"}' --eval-episodes 0"""
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(utils.Run, "save", lambda *_, **__: None)  # as under kill -9
        call(f"{SHORT} {flags}")
    assert steps_of("run") == [128, 256, 384]
    assert call("--resume run --total-timesteps 256").steps == 256
    assert_one_curve("run")


def test_settings_saved_by_an_editor_are_read_and_kept():
    result = call(SHORT)
    settings = json.loads(Path("run/args.json").read_text())
    edited = json.dumps(settings | {"total_timesteps": 1.1e3, "note": "mine"}).encode("utf-16")
    Path("run/args.json").write_bytes(edited)
    assert call("--evaluate run").eval_returns == result.eval_returns[-1:]
    assert call("--resume run").steps == 1152 and Path("run/args-1.json").read_bytes() == edited
    for name, value in [
        ("gamma", "0,99"),
        ("num_envs", 4.5),
        ("hidden_sizes", "64"),
        ("env_id", None),
        ("env_kwargs", []),
    ]:
        Path("run/args.json").write_text(json.dumps(settings | {name: value}))
        with pytest.raises(
            utils.UsageError, match=f"--{name.replace('_', '-')} is .* in run/args.json; give"
        ):
            call("--resume run")
