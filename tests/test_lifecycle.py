"""What every script promises of a run: it can be evaluated, stopped, resumed and used."""

import dataclasses
import gc
import importlib
import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import harness
import utils
from harness import assert_same_state, call, latest, launch, series, shell, steps_of, wait_for

CYCLE = 128
SHORT = "--env-id CartPole-v1 --num-envs 4 --num-steps 32 --total-timesteps 1024 --eval-episodes 2"
REPLAY = "--learning-starts 128 --buffer-size 2000 --batch-size 8 --updates-per-step 0.015625 --anneal-lr"
QUICK = {  # a run of 8 cycles
    "sebulba_ppo": SHORT,
    "anakin_ppo": f"{SHORT} --chunk-cycles 1",
    "sac": f"{SHORT} {REPLAY} --hidden-sizes 64 64",
    "r2d2": f"{SHORT} {REPLAY}",
    "sebulba_ippo": SHORT.replace("CartPole-v1", "toy_teams:TwoPoles-v0"),
}
ENDLESS = "--total-timesteps 1e9"


def by_default_on(*scripts):
    """For a slow test of code in `utils`, which all scripts share. `--every-script` runs it on all."""
    return pytest.mark.by_default_on(*scripts)


@pytest.fixture(params=QUICK)
def script(request):
    return request.param


@pytest.fixture
def start(script):
    return lambda flags="": call(script, f"{QUICK[script]} --run-dir run {flags}")


def assert_one_curve(folder):
    """Every cycle up to the checkpoint is there once, in `metrics.csv` and in TensorBoard."""
    expected = list(range(CYCLE, latest(folder).meta["step"] + 1, CYCLE))
    assert steps_of(folder) == expected
    events = EventAccumulator(str(folder), {"scalars": 0}, purge_orphaned_data=False).Reload()
    assert [event.step for event in events.Scalars("charts/SPS")] == expected
    assert len(set(steps_of(folder, "eval/return"))) == len(steps_of(folder, "eval/return"))


def test_the_run_folder(script, start):
    result = start("--total-timesteps 1000 --eval-every 500 --checkpoint-every 128")
    assert result.steps == 1024 and steps_of("run", "eval/return") == [0, 512, 1024]
    assert result.eval_returns == pytest.approx([score for _, score in series("run", "eval/return")])
    assert Path("run/metrics.csv").read_text().startswith("step,seconds,tag,value\n")
    saved = json.loads(Path("run/args.json").read_text())
    assert saved["total_timesteps"] == 1000 and saved["learning_rate"] > 0 and saved["exp_name"] == script
    best = [0, 512, 1024][np.argmax(result.eval_returns)]
    assert set(utils.checkpoint_files(Path("run"))) == {768, 896, 1024, best}
    assert call(script, "--evaluate run --best").eval_returns == [max(result.eval_returns)]
    assert "_hparams_/session_start_info" in EventAccumulator("run").Reload().summary_metadata
    assert_one_curve("run")


def test_evaluation_changes_nothing_and_the_seed_everything(start):
    start("--eval-every 256")
    start("--eval-episodes 0 --run-dir quiet")
    start("--seed 2 --run-dir other")
    assert_same_state("run", "quiet")
    assert not series("quiet", "eval/return")
    with pytest.raises(AssertionError):
        assert_same_state("run", "other")


@by_default_on("anakin_ppo", "r2d2")
def test_evaluate_ends_with_the_return_and_writes_nothing(script, start):
    result = start()
    before = {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}
    status, output = shell(script, "--evaluate run")
    assert (status, output.splitlines()[-1]) == (0, f"eval/return {result.eval_returns[-1]}")
    assert before == {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}


def test_an_evaluation_episode_is_cut_off(start, capsys):
    assert start("--eval-max-steps 3").eval_returns == [3, 3]
    assert "2 episodes cut off" in capsys.readouterr().out


@pytest.mark.parametrize("number", [pytest.param(signal.SIGINT, marks=by_default_on("sac")), signal.SIGTERM])
def test_a_signal_saves_and_a_resume_goes_on(script, number):
    with launch(script, f"{QUICK[script]} {ENDLESS} --run-dir run") as process:
        wait_for(lambda: len(steps_of("run")) > 2, process)
        with pytest.raises(utils.UsageError, match="in use by a live run"):
            call(script, "--resume run")
        process.send_signal(number)
        assert process.wait(30) == 128 + number
        assert "--resume run" in process.stdout.read()
    assert_one_curve("run")
    step = latest("run").meta["step"]
    assert call(script, f"--resume run --total-timesteps {step + 1}").steps == step + CYCLE
    assert_one_curve("run")


@by_default_on("anakin_ppo", "r2d2")
def test_a_signal_during_an_evaluation_saves(script):
    flags = f"{QUICK[script]} {ENDLESS} --eval-every 128 --eval-episodes 3000 --run-dir run"
    with launch(script, flags) as process:
        wait_for(lambda: steps_of("run"), process)
        process.terminate()
        assert process.wait(30) == 143
    assert latest("run").meta["step"] == steps_of("run")[-1]


@by_default_on("sebulba_ppo")
def test_a_second_ctrl_c_leaves_at_once(script):
    with launch(script, f"{QUICK[script]} --hidden-sizes 7 5 3 --eval-episodes 0 --run-dir run") as process:
        wait_for(Path("run/metrics.csv").exists, process)  # it now compiles a network that no cache holds
        while process.poll() is None:
            process.send_signal(signal.SIGINT)
            time.sleep(0.02)
        assert process.returncode in (130, -signal.SIGINT)
    assert call(script, "--resume run --hidden-sizes 7 5 3 --total-timesteps 128").steps >= 128


@by_default_on("anakin_ppo")
def test_kill_9_at_random_moments_loses_nothing_that_was_saved(script):
    flags = f"{QUICK[script]} {ENDLESS} --checkpoint-every 128 --eval-every 512 --run-dir run --auto-resume"
    rng, reached = random.Random(0), 0
    for round in range(4):
        with launch(script, flags) as process:
            wait_for(Path("run/args.json").exists, process)  # the first round ends before any checkpoint
            if round:
                wait_for(
                    lambda last=reached: max(utils.checkpoint_files(Path("run")), default=0) > last, process
                )
                time.sleep(rng.uniform(0, 0.2))
        if round:
            assert latest("run").meta["step"] == max(utils.checkpoint_files(Path("run"))) > reached
            reached = latest("run").meta["step"]
    assert call(script, f"--resume run --total-timesteps {reached + 1}").steps == reached + CYCLE
    assert_one_curve("run")


@by_default_on("sebulba_ppo")
def test_a_full_disk_is_reported_and_the_run_resumes(script, start):
    start()

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (70_000, 70_000))  # room for all but a checkpoint

    status, output = shell(script, "--resume run --total-timesteps 1280", preexec_fn=fill_disk)
    assert status == 1 and "Make room, then use --resume" in output and "Traceback" not in output
    assert latest("run").meta["step"] == 1024
    assert call(script, "--resume run").steps == 1280
    assert_one_curve("run")


@by_default_on("sebulba_ppo", "anakin_ppo")
def test_a_failure_while_logging_saves_the_state_under_its_own_step(script, start, monkeypatch):
    def closed_pipe(run, _):
        if run.step == 3 * CYCLE:
            raise BrokenPipeError

    with monkeypatch.context() as patch, pytest.raises(BrokenPipeError):
        patch.setattr(utils.Run, "show_progress", closed_pipe)
        start()
    assert latest("run").meta["step"] == 2 * CYCLE
    call(script, "--resume run")
    assert_one_curve("run")


@by_default_on("sac")
def test_counts_may_be_floats_in_python_too(script):
    module = importlib.import_module(script)
    args = utils.parse_flags(module.Args, module.DEFAULTS, QUICK[script].split())
    assert module.main(dataclasses.replace(args, num_envs=4.0, total_timesteps=1e2)).steps == CYCLE
    with pytest.raises(utils.UsageError, match="--num-envs is 4.5; give a whole number"):
        module.main(dataclasses.replace(args, num_envs=4.5))


@pytest.mark.parametrize("damage", ["cut short", "one byte"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(script, start, capsys, damage):
    start("--checkpoint-every 256")
    newest = utils.checkpoint_files(Path("run"))[1024]
    data = bytearray(newest.read_bytes())
    data[data.index(max(latest("run").arrays.values(), key=np.size).tobytes())] ^= 0xFF
    newest.write_bytes(data[:1000] if damage == "cut short" else data)
    assert call(script, "--resume run").steps == 1024
    output = capsys.readouterr()
    assert f"{newest} is damaged" in output.err and "resuming at step 768" in output.out
    assert_one_curve("run")


def test_a_moved_run_goes_on_in_another_layout_with_its_schedule_and_optimiser(script, start, capsys):
    start("--learning-rate 0.001")
    shutil.move("run", "a run; $moved")
    assert call(script, "--resume 'a run; $moved'").steps == 1024
    assert "nothing to do" in capsys.readouterr().out
    before = latest("a run; $moved").arrays
    call(script, "--resume 'a run; $moved' --total-timesteps 2048 --learner-device-ids 0 1")
    after = latest("a run; $moved").arrays
    assert dict(series("a run; $moved", "charts/learning_rate"))[1152] == pytest.approx(0.0005)
    counters = [name for name in before if name.endswith(("/count", "/total"))]
    assert counters and all((after[name] == 2 * before[name]).all() for name in counters)
    assert_one_curve("a run; $moved")


def test_early_stops_stay_stopped_until_extended(script, start):
    assert start("--target-return 1").steps == call(script, "--resume run").steps == 0
    assert call(script, "--resume run --target-return 1000").steps == 1024
    flat = start("--run-dir flat --eval-max-steps 3 --eval-every 128 --patience 2")
    assert (flat.steps, flat.eval_returns) == (256, [3, 3, 3])
    assert call(script, "--resume flat").steps == 256
    assert call(script, "--resume flat --patience 3").steps == 384


def test_refusals_leave_the_folder_as_it_was(script, start):
    start()
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    for flags, message in [
        (f"{QUICK[script]} --run-dir run", "holds a run already"),
        ("--resume run --hidden-sizes 5", "change the saved shape"),
        ("--resume nowhere", "Give the folder of a run"),
        ("--auto-resume", "add --run-dir"),
        ("--evaluate run --eval-episodes 0", "at least 1"),
        ("--resume run --gamma 1.5", "--gamma is 1.5"),
    ]:
        with pytest.raises(utils.UsageError, match=message):
            call(script, flags)
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    for change, message in [({"script": "other"}, "is a run of other.py"), ({"format": 99}, "upgrade")]:
        Path("run/run.json").write_text(json.dumps(json.loads(before[Path("run/run.json")]) | change))
        with pytest.raises(utils.UsageError, match=message):
            call(script, "--resume run")


@by_default_on("sac")
def test_bad_input_exits_2_without_a_traceback(script):
    status, output = shell(script, "--env-id Nonsense-v0")
    assert status == 2 and output.startswith("error: unknown --env-id") and not os.listdir()


@pytest.mark.parametrize("env_id", ["run.payload:Env-v0", "run.payload:make_env", "os:getcwd"])
def test_a_folder_cannot_run_code(script, start, env_id, monkeypatch):
    start()
    Path("elsewhere/run").mkdir(parents=True)  # a namesake on the path must not vouch for the folder
    monkeypatch.syspath_prepend(Path("elsewhere").absolute())
    Path("run/payload.py").write_text("open('ran', 'w')")
    saved = json.loads(Path("run/args.json").read_text())
    Path("run/args.json").write_text(json.dumps(saved | {"env_id": env_id}))
    with pytest.raises(utils.UsageError, match="give it again with --env-id"):
        call(script, "--resume run")
    assert not Path("ran").exists()


def test_changed_source_is_warned_of(script, start, capsys):
    start()
    Path(f"run/{script}.py.txt").write_text("an older version")
    call(script, "--resume run --total-timesteps 1100")
    assert f"{script}.py has changed" in capsys.readouterr().err


def test_the_documented_policy_loop_runs_without_the_simulator(script, start):
    team = script == "sebulba_ippo"
    start("--run-dir runs/foraging --env-id Foraging-8x8-2p-1f-v3" if team else "--run-dir runs/cartpole")
    manual = (harness.ROOT / "docs" / ("sebulba_ippo.md" if team else "running.md")).read_text()
    (example,) = [code for code in re.findall(r"```python\n(.*?)```", manual, re.S) if "load_policy" in code]
    code = "import sys; sys.modules.update(envpool=None, gymnax=None)\n" + example.replace(
        "sebulba_ppo", script
    )
    Path("cleanpod").symlink_to(harness.ROOT / "algos")  # as if installed
    score = float(subprocess.check_output([sys.executable, "-c", code]))
    assert score in (0, 1) if team else 8 <= score <= 500


def test_the_video_is_an_episode_in_h264(start):
    start("--capture-video --eval-episodes 1 --total-timesteps 128 --eval-max-steps 12")
    header, *frames = imageio_ffmpeg.read_frames("run/videos/step_000000000128.mp4")
    assert header["codec"] == "h264" and header["pix_fmt"].startswith("yuv420p")
    assert len(frames) == series("run", "eval/length")[-1][1] and frames[0] != frames[-1]


@by_default_on("sebulba_ppo")
def test_wandb_keeps_its_run_over_a_resume(script, start):
    start("--track")
    call(script, "--resume run --total-timesteps 1100")
    logs = list(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{json.loads(Path('run/run.json').read_text())['id']}.wandb"}
    assert all(b"episodic_return" in log.read_bytes() for log in logs)


def test_a_sweep_leaks_nothing(script):
    module, process = importlib.import_module(script), psutil.Process()
    args = utils.parse_flags(module.Args, module.DEFAULTS, QUICK[script].split())

    def trial(number):
        rate = np.float64(1e-3) / (1 + number)
        return module.main(dataclasses.replace(args, total_timesteps=256, learning_rate=rate)).run_dir

    def usage():
        gc.collect()
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return handlers, threading.active_count(), process.num_fds()

    with ThreadPoolExecutor(1) as pool:
        folders = [pool.submit(trial, 0).result(), trial(1)]
    before, threads, memory = usage(), process.num_threads(), process.memory_info().rss
    folders += [trial(number) for number in range(2, 20)]
    assert len(set(folders)) == 20 and usage() == before and process.num_threads() <= threads + 2
    assert process.memory_info().rss - memory < 100e6


def test_runs_of_the_same_second_get_their_own_folders():
    assert [utils.make_new_folder(Path("runs/a")).name for _ in range(3)] == ["a", "a-2", "a-3"]
