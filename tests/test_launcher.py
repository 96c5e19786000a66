"""The `cleanpod` command. `.ci/check-wheel` tries it as installed."""

from pathlib import Path

import pytest

from harness import ROOT, SAME_DEVICES, SHORT, shell


def test_forks_share_a_folder_with_a_utils_of_the_users_and_overwrite_nothing():
    Path("my ideas").mkdir()
    Path("my ideas/utils.py").write_text("mine")
    assert shell("cleanpod", "fork sac 'my ideas'")[0] == shell("cleanpod", "fork r2d2 'my ideas'")[0] == 0
    for name in ("sac.py", "r2d2.py", "cleanpod_utils/envs/host/pool.py"):
        assert Path("my ideas", name).read_bytes() == (ROOT / "algos" / name).read_bytes()
        Path("my ideas", name).write_text("mine")
    for script, message in [("sac", "sac.py exists already"), ("anakin_ppo", "pool.py exists already")]:
        status, output = shell("cleanpod", f"fork {script} 'my ideas'")
        assert status == 2 and message in output
    assert [path.read_text() for path in Path("my ideas").glob("*.py")] == ["mine"] * 3


def test_an_unknown_script_gets_the_list():
    status, output = shell("cleanpod", "ppo")
    assert status == 2 and "sebulba_ppo" in output and "Traceback" not in output


@pytest.mark.processes
def test_a_fork_is_frozen_and_is_exported_with_its_own_shared_code():
    shell("cleanpod", "fork sebulba_ppo frozen")
    with open("frozen/cleanpod_utils/__init__.py", "a") as file:
        file.write("print('my own copy')")
    status, output = shell(
        Path("frozen/sebulba_ppo.py"), f"{SHORT} --total-timesteps 128 --run-dir run", env=SAME_DEVICES
    )
    assert status == 0 and "my own copy" in output
    status, output = shell("cleanpod", "export run policy.onnx --script frozen/sebulba_ppo.py")
    assert status == 0 and "my own copy" in output and Path("policy.onnx").exists()
