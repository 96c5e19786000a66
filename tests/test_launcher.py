"""The `cleanpod` command. `.ci/check-wheel` tries it as installed."""

import re
from pathlib import Path

import pytest

from harness import ROOT, call, series, shell


def test_forks_share_a_folder_and_overwrite_nothing():
    assert shell("__main__", "fork sac 'my ideas'")[0] == shell("__main__", "fork r2d2 'my ideas'")[0] == 0
    for name in ("sac.py", "r2d2.py", "utils.py"):
        assert Path("my ideas", name).read_bytes() == (ROOT / "algos" / name).read_bytes()
        Path("my ideas", name).write_text("mine")
    for script, message in [("sac", "sac.py exists already"), ("anakin_ppo", "utils.py exists already")]:
        status, output = shell("__main__", f"fork {script} 'my ideas'")
        assert status == 2 and message in output
    assert [path.read_text() for path in Path("my ideas").iterdir()] == ["mine"] * 3


def test_an_unknown_script_gets_the_list():
    status, output = shell("__main__", "ppo")
    assert status == 2 and "sebulba_ppo" in output and "Traceback" not in output


def test_the_documented_fork_adds_a_flag_a_loss_term_and_a_metric():
    assert shell("__main__", "fork sebulba_ppo my_idea")[0] == 0
    script = Path("my_idea/sebulba_ppo.py")
    for kept, added in re.findall(r"```diff\n (.*\n)\+(.*\n)```", (ROOT / "docs/forking.md").read_text()):
        assert script.read_text().count(kept) == 1
        script.write_text(script.read_text().replace(kept, kept + added))
    flags = "--env-id CartPole-v1 --num-envs 4 --num-steps 32 --total-timesteps 128 --eval-episodes 0"
    assert shell(script, f"{flags} --kl-coef 10 --run-dir mine")[0] == 0
    call("sebulba_ppo", f"{flags} --run-dir plain")
    [(_, penalty)], [(_, kl)] = series("mine", "losses/kl_penalty"), series("mine", "losses/approx_kl")
    assert (
        penalty == pytest.approx(10 * kl, rel=1e-4) and kl < 0.8 * series("plain", "losses/approx_kl")[0][1]
    )
