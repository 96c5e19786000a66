"""A folder has one owner, nothing of a user's is lost, and another run is known by what it is."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from cleanpod_command import curves

import cleanpod_utils as utils
from cleanpod_utils.play import video
from harness import QUICK, assert_one_curve, call, contents, latest, module_of, parsed, paying

TEAM = f"{QUICK['sebulba_ippo']} --total-timesteps 128"


@pytest.mark.parametrize("script", QUICK)
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_live_run_follows_its_folder_and_leaves_the_next_one_there_alone(script, is_deleted):
    def replace_the_folder(step, scores):
        if step == 256:
            shutil.rmtree("run") if is_deleted else os.rename("run", "moved")
            call(script, f"{QUICK[script]} --seed 2 --target-return 0 --run-dir run")
            others.update(contents("run"))

    others = {}
    args = parsed(script, f"{QUICK[script]} --eval-every 256 --run-dir run")
    if is_deleted:
        with pytest.raises(OSError, match="run is no longer this run's folder"):
            module_of(script).main(args, replace_the_folder)
    else:
        assert module_of(script).main(args, replace_the_folder).run_dir == Path("moved").absolute()
        assert latest("moved").step == 1024
        assert_one_curve("moved")
    assert contents("run") == others


@pytest.mark.parametrize(
    "name", ["run.json", "events.out.tfevents.1.cleanpod", "replay.npz", "sebulba_ppo.py.txt"]
)
@pytest.mark.parametrize("mode", ["", "--auto-resume"])
def test_a_new_run_neither_overwrites_nor_adopts_a_file(name, mode):
    Path("run").mkdir()
    Path("run", name).write_text('{"mine": 1}')
    with pytest.raises(utils.UsageError, match=name):
        call("sebulba_ppo", f"{QUICK['sebulba_ppo']} --run-dir run {mode}")
    assert contents("run") == {Path("run", name): b'{"mine": 1}'}


def test_no_video_takes_the_place_of_another():
    for shade in (0, 255):
        with video.recording(Path(), 5) as add_frame:
            add_frame(np.full((16, 16, 3), shade))
    assert len(set(contents("videos").values())) == 2


@pytest.mark.parametrize("script", QUICK)
@pytest.mark.parametrize("flags", ["", "--eval-episodes 0"])
def test_after_a_full_disk_at_the_only_checkpoint_a_resume_starts_again(script, flags, monkeypatch):
    def fill_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="then use --resume"):
        patch.setattr(np, "savez", fill_disk)
        call(script, f"{QUICK[script]} {flags} --total-timesteps 256 --run-dir run")
    assert call(script, "--resume run").steps == 256
    assert_one_curve("run")


def test_an_opponent_is_known_by_its_run_and_step(capsys, monkeypatch):
    def is_new_task(flags):
        call("sebulba_ippo", f"--resume {flags}")
        return "the task has changed" in capsys.readouterr().out

    call("sebulba_ippo", f"{TEAM} --run-dir r0")
    call("sebulba_ippo", f"{TEAM} --opponents 1 --opponent-policy r0 --run-dir runs/r1")
    for spelling in ("r0/", Path("r0").absolute(), "r0 --opponents 1 1", "r0"):
        assert not is_new_task(f"runs/r1 --opponent-policy {spelling} --total-timesteps 256")
    score = call("sebulba_ippo", "--evaluate runs/r1").eval_returns
    with monkeypatch.context() as patch:
        patch.chdir("runs")
        assert call("sebulba_ippo", "--evaluate r1").eval_returns == score
        assert not is_new_task("r1")

    call("sebulba_ippo", "--resume r0 --total-timesteps 256")
    with pytest.raises(utils.UsageError, match="step 128.*now at 256"):
        call("sebulba_ippo", "--evaluate runs/r1")
    assert is_new_task("runs/r1 --opponent-policy r0")

    os.rename("r0", "away")
    call("sebulba_ippo", f"{TEAM} --total-timesteps 256 --run-dir r0")
    with pytest.raises(utils.UsageError, match="no longer in r0"):
        call("sebulba_ippo", "--resume runs/r1")
    assert not is_new_task("runs/r1 --opponent-policy away")
    assert is_new_task("runs/r1 --opponent-policy r0")


def test_the_order_of_opponents_is_no_part_of_a_task():
    first, second = (
        utils.start(parsed("sebulba_ippo", f"--opponents {x}"), "a.py")[0] for x in ("a b", "b a")
    )
    assert first.opponents == second.opponents


@pytest.mark.parametrize("script", QUICK)
def test_a_source_is_known_by_its_run(script, monkeypatch):
    def start(flags):
        return call(script, f"{QUICK[script]} --target-return 0 {flags}")

    def seeds_of_each_row(folder):
        with monkeypatch.context() as patch:
            patch.chdir("runs")
            return sorted(len(x.curves) for x in curves.read_groups([Path(folder)], "eval/return").values())

    for seed in (1, 2):
        start(f"--seed {seed} --run-dir cold{seed}")
        start(f"--seed {seed} --init-from cold{seed} --run-dir runs/warm{seed}")
    assert seeds_of_each_row(".") == [2]
    os.rename("cold1", "moved")
    start("--init-from moved/ --run-dir runs/warm1 --auto-resume")
    start("--gamma 0.5 --run-dir cold1")
    with pytest.raises(utils.UsageError, match="did not start from cold1"):
        start("--init-from cold1 --run-dir runs/warm1 --auto-resume")
    start("--seed 3 --init-from cold1 --run-dir runs/warm3")
    assert seeds_of_each_row("..") == [1, 1, 2, 2]


def test_a_checkpoint_that_cannot_be_opened_is_not_taken_for_damaged(monkeypatch):
    def open_but_the_latest(path, *rest, **options):
        if str(path).endswith("step_000000001024.npz"):
            raise PermissionError(13, "Permission denied")
        return opened(path, *rest, **options)

    call("sebulba_ppo", f"{QUICK['sebulba_ppo']} --checkpoint-every 256 --run-dir run")
    before, opened = contents("run"), open
    with monkeypatch.context() as patch:
        patch.setattr("builtins.open", open_but_the_latest)
        patch.setattr("io.open", open_but_the_latest)
        with pytest.raises(utils.UsageError, match="1024.npz: Permission denied"):
            call("sebulba_ppo", "--resume run --total-timesteps 1152")
    assert contents("run") == before


def test_a_resume_on_another_env_sets_the_replay_aside():
    call("sac", f"{QUICK['sac']} {paying('sac', 1)} --total-timesteps 256 --save-replay --run-dir run")
    replay = Path("run/replay.npz").read_bytes()
    call("sac", f"--resume run {paying('sac', 2)} --total-timesteps 384")
    assert Path("run/replay-1.npz").read_bytes() == replay != Path("run/replay.npz").read_bytes()


def test_a_run_follows_a_folder_that_moves_during_a_save(monkeypatch):
    def save_and_move(*inputs, **arrays):
        save(*inputs, **arrays)
        if Path("run").exists():
            Path("run").rename("moved")

    save = np.savez
    monkeypatch.setattr(np, "savez", save_and_move)
    assert call("sebulba_ppo", f"{QUICK['sebulba_ppo']} --run-dir run").steps == latest("moved").step == 1024
    assert not Path("run").exists()
