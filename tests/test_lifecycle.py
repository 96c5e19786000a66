"""The shared code of a run, on one script: it can be evaluated, resumed, refused and repeated."""

import dataclasses
import functools
import gc
import json
import os
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from cleanpod import sebulba_ppo

import cleanpod_utils as utils
import harness
from cleanpod_utils.machine import limits
from cleanpod_utils.run import checkpoints, folders
from cleanpod_utils.run.store import Store
from harness import CYCLE, QUICK, assert_one_curve, contents, latest

call, shell = (functools.partial(f, "sebulba_ppo") for f in (harness.call, harness.shell))
SHORT = QUICK["sebulba_ppo"]


def start(flags=""):
    return call(f"{SHORT} --run-dir run {flags}")


def test_evaluate_ends_with_the_return_and_writes_nothing():
    result = start()
    before = {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}
    status, output = shell("--evaluate run", env=harness.SAME_DEVICES)
    assert (status, output.splitlines()[-1]) == (0, f"eval/return {result.eval_returns[-1]}")
    assert before == {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}


def test_a_full_disk_is_reported_and_the_run_resumes():
    start()

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (70_000, 70_000))  # room for all but a checkpoint

    status, output = shell(
        "--resume run --total-timesteps 1280", preexec_fn=fill_disk, env=harness.SAME_DEVICES
    )
    assert status == 1 and "Make room, then use --resume" in output and "Traceback" not in output
    assert latest("run").meta["step"] == 1024
    assert call("--resume run").steps == 1280
    assert_one_curve("run")


def test_a_failure_while_logging_saves_the_state_under_its_own_step(monkeypatch):
    def record(run, step, scalars, record=Store.log):
        record(run, step, scalars)
        if step == 3 * CYCLE:
            raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Store, "log", record)
        start()
    assert latest("run").meta["step"] == 2 * CYCLE
    call("--resume run")
    assert_one_curve("run")


def test_counts_may_be_floats_in_python_too():
    module = sebulba_ppo
    args = harness.parsed("sebulba_ppo", SHORT)
    assert module.main(dataclasses.replace(args, num_envs=4.0, total_timesteps=1e2)).steps == CYCLE
    with pytest.raises(utils.UsageError, match="--num-envs is 4.5; give a whole number"):
        module.main(dataclasses.replace(args, num_envs=4.5))


@pytest.mark.parametrize("damage", ["cut short", "one byte"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(capsys, damage):
    start("--checkpoint-every 256")
    newest = checkpoints.checkpoint_files(Path("run"))[1024]
    data = bytearray(newest.read_bytes())
    data[data.index(max(latest("run").arrays.values(), key=np.size).tobytes())] ^= 0xFF
    newest.write_bytes(data[:1000] if damage == "cut short" else data)
    assert call("--resume run").steps == 1024
    output = capsys.readouterr()
    assert f"{newest} is damaged" in output.err and "resuming at step 768" in output.out
    assert_one_curve("run")


def test_early_stops_stay_stopped_until_extended():
    assert start("--target-return 1").steps == call("--resume run").steps == 0
    assert call("--resume run --target-return 1000").steps == 1024
    flat = start("--run-dir flat --eval-max-steps 3 --eval-every 128 --patience 2")
    assert (flat.steps, flat.eval_returns) == (256, [3, 3, 3])
    assert call("--resume flat").steps == 256
    assert call("--resume flat --patience 3").steps == 384


def test_refusals_leave_the_folder_as_it_was():
    start()
    before = contents("run")
    for flags, message in [
        (f"{SHORT} --run-dir run", "holds a run already"),
        ("--resume run --hidden-sizes 5", "change the saved shape"),
        ("--resume run --relu", "--relu would change the saved shape or meaning"),
        ("--evaluate run --relu", "--relu would change"),
        ("--resume run --no-norm-obs", "change the saved shape"),
        ("--resume nowhere", "Give the folder of a run"),
        ("--auto-resume", "add --run-dir"),
        ("--evaluate run --eval-episodes 0", "at least 1"),
        ("--resume run --gamma 1.5", "--gamma is 1.5"),
    ]:
        with pytest.raises(utils.UsageError, match=message):
            call(flags)
    assert before == contents("run")
    for change, message in [({"script": "other"}, "is a run of other.py"), ({"format": 99}, "upgrade")]:
        Path("run/run.json").write_text(json.dumps(json.loads(before[Path("run/run.json")]) | change))
        with pytest.raises(utils.UsageError, match=message):
            call("--resume run")


def test_bad_input_exits_2_without_a_traceback():
    status, output = shell("--env-id Nonsense-v0")
    assert status == 2 and output.startswith("error: unknown --env-id") and not os.listdir()


@pytest.mark.parametrize("env_id", ["run.payload:Env-v0", "run.payload:make_env", "os:getcwd"])
def test_a_folder_cannot_run_code(env_id, monkeypatch):
    start()
    Path("elsewhere/run").mkdir(parents=True)  # a namesake on the path must not vouch for the folder
    monkeypatch.syspath_prepend(Path("elsewhere").absolute())
    Path("run/payload.py").write_text("open('ran', 'w')")
    saved = json.loads(Path("run/args.json").read_text())
    Path("run/args.json").write_text(json.dumps(saved | {"env_id": env_id}))
    with pytest.raises(utils.UsageError, match="give it again with --env-id"):
        call("--resume run")
    assert not Path("ran").exists()


def test_changed_source_is_warned_of(capsys):
    start()
    Path("run/sebulba_ppo.py.txt").write_text("an older version")
    call("--resume run --total-timesteps 1100")
    assert "sebulba_ppo.py has changed" in capsys.readouterr().err


def test_wandb_keeps_its_run_over_a_resume():
    start("--track")
    call("--resume run --total-timesteps 2048")
    logs = list(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{json.loads(Path('run/run.json').read_text())['id']}.wandb"}
    assert all(b"episodic_return" in log.read_bytes() for log in logs)


def test_a_sweep_leaks_nothing():
    module, process = sebulba_ppo, psutil.Process()
    args = harness.parsed("sebulba_ppo", SHORT)

    def trial(number):
        rate = np.float64(1e-3) / (1 + number)
        return module.main(dataclasses.replace(args, total_timesteps=256, learning_rate=rate)).run_dir

    def usage():
        gc.collect()
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return handlers, threading.active_count(), process.num_fds()

    with ThreadPoolExecutor(1) as pool:
        made = [pool.submit(trial, 0).result(), trial(1)]
    before, threads, memory = usage(), process.num_threads(), process.memory_info().rss
    made += [trial(number) for number in range(2, 12)]
    assert len(set(made)) == 12 and usage() == before and process.num_threads() <= threads + 2
    assert process.memory_info().rss - memory < 55e6


def test_runs_of_the_same_second_get_their_own_folders():
    assert [folders.make_new(Path("a")).name for _ in range(3)] == ["a", "a-2", "a-3"]


def test_a_checkpoint_is_played_with_the_network_that_it_was_trained_as():
    """The first release took --relu on a resume, and wrote it into `args.json`."""
    result = start()
    Path("run/args.json").write_text(
        json.dumps(json.loads(Path("run/args.json").read_text()) | {"relu": True})
    )
    assert call("--evaluate run --best").eval_returns == [max(result.eval_returns)]
    call("--resume run --total-timesteps 1100")
    assert latest("run").meta["args"]["relu"] is False


def test_fields_set_in_python_after_parsing_count_on_a_resume():
    start()
    args = harness.parsed("sebulba_ppo", "--resume run")
    args.total_timesteps = 1100
    assert sebulba_ppo.main(args).steps == 1152


def test_a_run_too_large_to_train_here_can_be_evaluated(monkeypatch):
    result = start()
    monkeypatch.setattr(limits, "memory_limit", lambda: 100_000)
    with pytest.raises(utils.UsageError, match="would take"):
        call("--resume run")
    assert call("--evaluate run").eval_returns == result.eval_returns[-1:]


def test_a_run_of_envpool_is_evaluated_on_an_env_of_the_users():
    start("""--env-kwargs '{"max_episode_steps": 5}'""")
    assert call("--evaluate run --env-id toy_envs:make_cartpole").eval_returns[0] > 8


def test_wandb_leaves_the_callers_own_run_open():
    import wandb

    with wandb.init(dir=".") as own:
        start("--track --total-timesteps 128")
        assert wandb.run is own
        own.log({"mine": 1})
    assert len(list(Path("run/wandb").glob("offline-run-*/*.wandb"))) == 1


def test_a_tilde_in_python_is_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    args = harness.parsed("sebulba_ppo", SHORT)
    sebulba_ppo.main(dataclasses.replace(args, run_dir=Path("~/run")))
    assert os.listdir() == ["home"] and sebulba_ppo.load_policy("~/run")([0, 0, 0, 0]) in (0, 1)


def test_a_folder_that_cannot_be_written_gets_the_cure_for_that(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    start()
    with (
        monkeypatch.context() as patch,
        pytest.raises(utils.UsageError, match="make it writable, or resume a copy"),
    ):
        patch.setattr(folders.filelock.FileLock, "acquire", refuse)
        call("--resume run")
    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(OSError, match="Permission denied. Make it writable"):
        call("--resume run --total-timesteps 1100")


def test_a_lock_left_on_another_machine_is_named(monkeypatch):
    start()
    monkeypatch.setattr(folders.filelock, "FileLock", folders.filelock.SoftFileLock)  # as without flock
    Path("run/.lock").write_text("123\nanother-node\n")
    with pytest.raises(utils.UsageError, match="delete run/.lock"):
        call("--resume run")
    Path("run/.lock").unlink()
    assert call("--resume run").steps == 1024


def test_a_disk_that_fills_under_the_logs_is_reported():
    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    flags = "--total-timesteps 1e6 --hidden-sizes 2 --checkpoint-every 0 --eval-episodes 0 --run-dir run"
    status, output = shell(
        f"{SHORT} {flags}", preexec_fn=fill_disk, env={"JAX_ENABLE_COMPILATION_CACHE": "0"}
    )
    assert status == 1 and "Make room, then use --resume" in output and "Traceback" not in output
