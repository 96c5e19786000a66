"""`cleanpod plot`: which runs go together, and the statistics of its tables."""

import csv
import itertools
import json
import os
from pathlib import Path

import matplotlib.image
import numpy as np
import pandas as pd
import pytest
from cleanpod_command import figure, plot, scores
from scipy import stats

from harness import QUICK, SHORT, call, env, latest, series, shell

TAG = "charts/episodic_return"


def write_run(rows, env="Env-v0", name="ppo", **flags):
    """`rows` are lines of the log, or a final score at step 100."""
    Path("runs").mkdir(exist_ok=True)
    (folder := Path("runs", f"run{len(list(Path('runs').iterdir()))}")).mkdir()
    rows = rows if isinstance(rows, list) else [f"50,1,{TAG},0", f"100,2,{TAG},{rows}"]
    (folder / "args.json").write_text(json.dumps({"env_id": env, "exp_name": name, **flags}))
    (folder / "metrics.csv").write_text("step,seconds,tag,value\n" + "\n".join(rows))
    return folder


def finals(tag=TAG):
    groups = plot.read_groups([Path("runs")], tag)
    return {name: scores.finals(group).tolist() for (_, name), group in groups.items()}


@pytest.mark.parametrize(("output", "magic"), [("a.png", b"\x89PNG"), ("a.pdf", b"%PDF")])
def test_runs_of_unequal_length_or_with_no_episode_are_named(output, magic, capsys):
    folders = [
        write_run([f"10,1,{TAG},0", f"95,2,{TAG},1", f"100,3,{TAG},3", "110,4,char"], name="$b$"),
        write_run([f"50,7,{TAG},4"], name="$b$"),
        write_run(["10,1,charts/SPS,5"]),
        write_run([f"9,1,{TAG},2", f"9,1,seed1/{TAG},2", f"9,1,seed2/{TAG},2"], "Other-v0", "many"),
        Path("nowhere"),
    ]
    for folder, rows in zip(folders, ["\n95,2,{0},20\n100,3,{0},20", "\n50,7,{0},20"]):
        with (folder / "metrics.csv").open("a") as file:
            file.write(rows.format("charts/episodes"))
    plot.main(folders, output=Path(output), threshold=3)
    out, err = capsys.readouterr()
    assert out.splitlines()[2:] == [
        "| Env-v0 | \\$b\\$ | 2 | 50 to 100 | 3.00 ± 12.71 | 2.00; 4.00 | 2 of 2 | 75 ± 318 | 5.00 ± 25.41 |",
        "| Other-v0 | many | 2 | 9 | 2.00 ± 0.00 | 2.00; 2.00 | 0 of 2 | - | - |",
    ]
    assert "left out runs/run2" in err and "left out nowhere" in err
    assert Path(output).read_bytes().startswith(magic)


def test_a_sweep_under_one_name_is_a_row_for_each_setting():
    for rate in (0.1, 0.2):
        for seed in (1, 2, 3):
            write_run(
                10 * rate + seed, name=f"ppo_seed{seed}", seed=seed, learning_rate=rate, eval_every=seed
            )
    assert finals() == {"ppo --learning-rate 0.1": [2, 3, 4], "ppo --learning-rate 0.2": [3, 4, 5]}
    status, output = shell("cleanpod", "plot runs --output a.svg --format latex")
    assert status == 0 and r"ppo -{}-learning-rate 0.2 & 3" in output and r"4.00 $\pm$ 2.48" in output


def test_a_label_leaves_out_what_follows_from_a_preset_and_what_an_older_run_lacks():
    write_run(1, seed=1, preset="fast", tau=1, relu=True, sizes=[8, 8], given=["preset"])
    write_run(2, seed=1, preset="default", tau=2, relu=True, sizes=[8, 8], newer=0, given=[])
    write_run(3, seed=2, preset="default", tau=2, relu=True, sizes=[8, 8], given=[])
    write_run(4, seed=1, preset="fast", tau=1, relu=False, sizes=[4], given=["preset", "relu", "sizes"])
    assert finals() == {
        "ppo --preset fast --relu --sizes 8 8": [1],
        "ppo --preset fast --no-relu --sizes 4": [4],
        "ppo --preset default": [2, 3],
    }


@pytest.mark.parametrize(
    ("newer", "label"),
    [
        ({"target_kl": 0.01}, "ppo --target-kl 0.01"),
        ({"frame_stack": 4}, "ppo --frame-stack 4"),
        ({"preset": "fast"}, "ppo --preset fast"),
        ({"gamma": 0.5}, "ppo --gamma 0.5"),
    ],
)
def test_an_older_run_is_no_seed_of_a_newer_one_with_another_setting(newer, label):
    write_run(1, seed=1, gamma=0.9)
    write_run(2, seed=2, **{"gamma": 0.9, "preset": "default", "frame_stack": 1, "target_kl": None} | newer)
    assert len(found := finals()) == 2 and found[label] == [2]


def test_an_older_run_is_a_seed_of_a_newer_one_with_the_same_setting():
    write_run(1, seed=1, team_reward=True)
    write_run(2, seed=2, team_reward=True, action_mask=True, preset="default", frame_stack=1, target_kl=None)
    assert finals() == {"ppo": [1, 2]}


def test_an_unfinished_run_and_a_repeated_seed_are_named_and_not_averaged(capsys):
    os.utime(write_run(1, seed=1, total_timesteps=100) / "metrics.csv", (0, 0))
    write_run(2, seed=1, total_timesteps=100)
    write_run([f"60,1,{TAG},3"], seed=2, total_timesteps=100)
    assert finals() == {"ppo": [2], "ppo (unfinished)": [3]}
    err = capsys.readouterr().err
    assert "run2 ends at step 60 of 100" in err and "left out seed 1 of runs/run0" in err


def test_the_order_of_rows_changes_nothing():
    rows = [f"{t},{t},seed{s}/{TAG},{(t * s) % 7}" for t in range(1, 120) for s in (9, 10)]
    path = write_run(rows, total_timesteps=119) / "metrics.csv"
    clean = finals()
    for column in (2, 3):
        path.write_text(
            "step,seconds,tag,value\n" + "\n".join(sorted(rows, key=lambda x: x.split(",")[column]))
        )
        assert finals() == clean


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"step;seconds;tag;value\n1;1;a;1", "its first line"),
        (f"step,seconds,tag,value\n1,1,{TAG},1,5".encode(), "line 2 has more cells"),
        ("step,seconds,tag,value\n".encode("utf-16"), "can't decode"),
    ],
)
def test_a_log_that_cannot_be_read_is_named_with_the_cause(data, cause, capsys):
    (write_run(1) / "metrics.csv").write_bytes(data)
    with pytest.raises(SystemExit, match="2"):
        plot.main([Path("runs")])
    assert "run0/metrics.csv: " in (err := capsys.readouterr().err) and cause in err


def test_the_statistics_over_envs_are_those_of_rliable(monkeypatch):
    """The expected values are from rliable 1.2.0 on these scores, with 10,000 and 2,000 resamples."""
    ours = np.array([[7, 8, 7, 4, 6], [8, 7, 7, 6, 5], [7, 5, 6, 5, 4], [3, 7, 7, 7, 5]]) / 10
    theirs = np.array([[5, -2, 5, 4, 3], [4, 0, 5, 10, 0], [8, 4, 10, 6, 5], [7, 3, 2, 6, 5]]) / 10
    assert scores.with_bootstrap("x", scores.interquartile_mean, [*ours]).text == "0.63"  # too few seeds
    monkeypatch.setattr(scores, "ENOUGH_SEEDS", 5)
    mean, *interval = scores.with_bootstrap("x", scores.interquartile_mean, [*ours]).numbers.values()
    assert mean == pytest.approx(0.63) and interval == pytest.approx([0.55, 0.69], abs=0.011)
    chance, *interval = scores.with_bootstrap(
        "x", scores.chance_of_winning, [*ours, *theirs]
    ).numbers.values()
    assert chance == pytest.approx(0.685) and interval == pytest.approx([0.525, 0.83], abs=0.016)


def test_unequal_numbers_of_seeds_count_as_if_each_env_had_their_common_multiple():
    rng = np.random.default_rng(0)
    few = [rng.normal(size=n) for n in (2, 3, 4)]
    expected = stats.trim_mean(np.concatenate([x.repeat(12 // len(x)) for x in few]), 0.25)
    assert scores.interquartile_mean(*few) == pytest.approx(expected)
    many = [rng.normal(size=n) for n in (10, 11, 13, 17, 19, 23)]  # whose common multiple is ten million
    mean, low, high = scores.with_bootstrap("x", scores.interquartile_mean, many).numbers.values()
    assert low < mean < high


def test_labels_follow_the_arguments_and_seeds_their_numbers(capsys):
    theirs = [write_run(score, name="baseline", seed=seed) for seed, score in [(10, 1), (9, 2)]]
    plot.main([write_run(5, name="ours", seed=1), *theirs], output=Path("a.csv"), labels=("Ours", "Baseline"))
    out, err = capsys.readouterr()
    assert "| Ours | 1 | 100 | 5.00 |" in out and out.endswith("| 2.00; 1.00 |\n")
    assert "Ours is ours\nBaseline is baseline" in err


def episodes(*rows):
    """The log of (step, mean return, number of episodes) rows."""
    return [f"{t},1,{tag},{x}" for t, *values in rows for tag, x in zip((TAG, "charts/episodes"), values)]


def reached(threshold):
    groups = plot.read_groups([Path("runs")], TAG)
    return [
        scores.first_reaching(x, threshold).step.tolist() for y in groups.values() for x in y.curves.values()
    ]


def test_a_row_weighs_as_many_episodes_as_it_has():
    write_run(episodes((95, 1000, 1), (100, 20, 9)))
    assert finals() == {"ppo": [118]}
    (group,) = plot.read_groups([Path("runs")], TAG).values()
    group.curves[Path("runs/run0")].points.step = [99, 100]
    assert figure.lines_of(group, "step").iloc[-1, 0] == 118


def test_a_threshold_is_reached_by_twenty_episodes_or_by_the_evaluation_that_met_a_target():
    write_run(
        episodes((1, 1, 1), (2, 0, 10), (3, 1, 1), (4, 0, 10), (5, 1, 15), (6, 1, 5), (7, 1, 1)), seed=1
    )
    write_run([*episodes((1, 0, 30)), "1,1,eval/return,1", "2,1,eval/return,0"], seed=2)
    write_run([*episodes((1, 0, 30)), "2,1,eval/return,1"], seed=3, target_return=0.9)
    assert reached(0.9) == [[6], [], [2]]


def test_the_table_tells_of_seeds_that_diverged_and_main_counts_them(capsys):
    flags = f"{env('toy_jax_envs:Cursed', share=0.01)} --num-seeds 6 --eval-episodes 1 --run-dir runs/a"
    result = call("anakin_ppo", f"{QUICK['anakin_ppo']} {flags}")
    count = latest("runs/a").arrays["diverged"].sum()
    each = [series("runs/a", f"seed{seed}/eval/return")[-1] for seed in range(1, 7)]
    assert 0 < count < 6 and each == [(1024, result.eval_returns[-1])] * 6
    capsys.readouterr()
    plot.main([Path("runs")], output=Path("a.csv"), format="csv")
    (row,) = csv.DictReader(capsys.readouterr().out.splitlines())
    assert (row["seeds"], row["diverged"]) == ("6", str(count))


def test_a_csv_table_has_one_plain_number_in_a_column(capsys):
    for seed, score in (1, 1000.5), (2, 3000):
        write_run([f"200704,1,{TAG},{score}"], seed=seed)
    plot.main([Path("runs")], output=Path("a.csv"), format="csv")
    assert capsys.readouterr().out.splitlines() == [
        "env,name,seeds,fewest_steps,steps,final,final_margin,seed_1,seed_2",
        "Env-v0,ppo,2,200704,200704,2000.25,12703.0282,1000.5,3000",
    ]


@pytest.mark.parametrize("wall_time", [False, True])
def test_a_figure_for_a_papers_column_has_all_its_text_inside(wall_time):
    sweep()
    drawn = figure.draw(plot.read_groups([Path("runs")], TAG), "eval/length", wall_time, (3.25, 2.2), True)
    drawn.savefig("a.png")
    for part in (
        *drawn.legends,
        *(x for panel in drawn.axes for x in (panel.xaxis.label, panel.yaxis.label)),
    ):
        assert drawn.bbox.count_contains(part.get_window_extent().corners()) == 4 or not part.get_text()


def test_envs_are_scaled_and_weigh_the_same_with_any_number_of_seeds(capsys):
    for name, env_id, values in [
        ("=a", "A", [4]),
        ("=a", "B", [90] * 3),
        ("b", "A", [2]),
        ("b", "B", [95, 5]),
    ]:
        for seed, value in enumerate(values):
            write_run(value, env_id, name, seed=seed)
    Path("ranges.json").write_text('{"A": [0, 10], "B": [0, 100]}')
    plot.main([Path("runs")], output=Path("a.csv"), format="csv", ranges=Path("ranges.json"))
    _, means, duels, _ = (list(csv.reader(x.splitlines())) for x in capsys.readouterr().out.split("\n\n"))
    assert means[1:] == [["'=a", "0.65"], ["b", "0.2"]] and duels[1:] == [["'=a", "b", "0.75"]]
    Path("ranges.json").write_text('{"A": [0, 10]}')
    with pytest.raises(SystemExit, match="2"):
        plot.main([Path("runs")], ranges=Path("ranges.json"))
    assert "lacks 'B'" in capsys.readouterr().err


def test_the_points_of_a_line_are_written_as_a_table():
    folders = [write_run([f"20,1,tag,{low}", f"40,2,tag,{low + 20}"], name="=a", seed=low) for low in (0, 4)]
    plot.main([*folders, write_run(["40,1,tag,1"], seed=4)], "tag", Path("points.csv"))
    head, first, *_, last, other = Path("points.csv").read_text().splitlines()
    assert head == "env,name,step,mean,lowest,highest,interval_low,interval_high,seed_0,seed_4"
    assert first == "Env-v0,'=a,20,2,0,4,-23.41,27.41,0,4"  # Student's t for two seeds is 12.706
    assert (last, other) == ("Env-v0,'=a,40,22,20,24,-3.412,47.41,20,24", "Env-v0,ppo,40,1,1,1,,,,1")


def test_a_mean_is_only_drawn_where_it_is_of_all_seeds():
    line = figure.band(pd.DataFrame([[np.nan, 9], [1, 3], [5, np.nan]]))
    mean, low = line["mean"], line.interval_low
    np.testing.assert_allclose([mean, low], [[np.nan, 2, np.nan], [np.nan, 2 - 12.706, np.nan]], 1e-4)


def sweep():
    for rate, seed in itertools.product((0.1, 0.2), (1, 2, 3)):
        write_run(30 * rate + seed, name="sebulba_ppo", seed=seed, ent_coef=rate)


def test_two_settings_get_welchs_test_under_the_names_that_are_given(capsys):
    """t = -3 / sqrt(2 / 3) on 4 degrees of freedom, whose 97.5% point is 2.776."""
    sweep()
    plot.main([Path("runs")], output=Path("a.csv"), labels=("low", "high"))
    assert capsys.readouterr().out.splitlines()[-1] == "| Env-v0 | low | high | -3.00 ± 2.27 | 0.021 |"
    with pytest.raises(SystemExit, match="2"):
        plot.main([Path("runs")], labels=("low",))
    assert "2 different name(s), for: sebulba_ppo --ent-coef 0.1; " in capsys.readouterr().err


def test_the_figure_is_in_words_and_fit_for_print():
    sweep()
    drawn = figure.draw(plot.read_groups([Path("runs")], TAG), TAG, False, None, True)
    (panel,), (legend,) = drawn.axes, drawn.legends
    assert (panel.get_xlabel(), panel.get_ylabel()) == ("environment steps", "return in training")
    assert legend.texts[0].get_text() == "Sebulba PPO, entropy coefficient 0.1 (3 seeds)"
    assert "95%" in legend.get_title().get_text()
    assert panel.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(5 + 4.303 / 3**0.5, 1e-3)
    plot.main([Path("runs")], output=Path("a.png"), size=(4, 2))
    assert matplotlib.image.imread("a.png").shape[:2] == (600, 1200)
    plot.main([Path("runs")], output=Path("a.pdf"))
    assert b"/Type3" not in Path("a.pdf").read_bytes() and b"/FontFile2" in Path("a.pdf").read_bytes()


@pytest.mark.slow
def test_a_zero_sum_game_is_drawn_by_its_evaluations_and_each_seed_has_its_losses(capsys):
    flags = "--env-id toy_plain_teams:Duel --num-seeds 2 --total-timesteps 256 --run-dir runs/a"
    call("anakin_ippo", f"{QUICK['anakin_ippo']} {flags}")
    assert (
        plot.usual_tag([Path("runs")]) == "eval/return"
        and "| step 256  eval/return" in capsys.readouterr().out
    )
    assert len(set(finals("losses/entropy")["anakin_ippo"])) == 2


def test_a_curve_is_averaged_in_bins_and_ends_with_its_run():
    write_run([f"{step},1,{TAG},{x}" for step, x in [(9, 0), (11, 2), (30, 5)]], seed=1)
    write_run([f"400,1,{TAG},0"], seed=2)
    (group,) = plot.read_groups([Path("runs")], TAG).values()
    np.testing.assert_array_equal(figure.lines_of(group, "step").seed_1.iloc[:5], [np.nan, 1, 3, 5, np.nan])


def test_a_run_that_stopped_early_has_finished():
    rows = [f"50,1,{TAG},1", "50,1,eval/return,9"]
    write_run(rows, seed=1, total_timesteps=100, target_return=9)
    write_run(2, seed=2, total_timesteps=100, target_return=9)
    write_run([*rows, "60,1,eval/return,9"], name="flat", total_timesteps=100, patience=1)
    assert sorted(finals().values()) == [[1], [1, 2]] and "unfinished" not in "".join(finals())


def test_real_runs_are_labelled_by_what_was_given_and_read_from_their_record():
    for seed, flags in [(1, ""), (2, "--save-replay"), (1, "--preset fast --learning-rate 0.05")]:
        call(
            "sac",
            f"{SHORT} --env-id Pendulum-v1 --total-timesteps 128 --eval-episodes 0 --seed {seed} {flags}",
        )
    clean = finals("charts/SPS")
    assert {name: len(x) for name, x in clean.items()} == {
        "sac --learning-rate 0.05 --preset fast": 1,
        "sac --preset default": 2,
    }
    for table, separator in zip(Path("runs").glob("*/metrics.csv"), ";\t"):
        table.write_text(table.read_text().replace(",", separator))
    assert finals("charts/SPS") == {name: pytest.approx(x) for name, x in clean.items()}


def test_a_linked_folder_counts_once_and_a_loop_of_links_ends():
    Path("runs/linked").symlink_to(write_run(1, seed=1).rename("elsewhere").absolute())
    Path("runs/loop").symlink_to(Path("runs").absolute())
    assert finals() == {"ppo": [1]}


def test_small_scores_keep_their_digits_and_a_name_stays_text(capsys):
    plot.main([write_run(0.0002, name="<b>a\nb</b> *c* d_e"), write_run(0.003)], output=Path("a.csv"))
    assert capsys.readouterr().out.splitlines()[2:] == [
        r"| Env-v0 | &lt;b&gt;a b&lt;/b&gt; \*c\* d_e | 1 | 100 | 0.000200 | 0.000200 |",
        "| Env-v0 | ppo | 1 | 100 | 0.00300 | 0.00300 |",
    ]


def test_without_wall_time_no_seconds_are_told(capsys):
    plot.main([write_run(episodes((100, 1, 20)))], threshold=1, wall_time=False)
    assert capsys.readouterr().out.splitlines()[::2] == [
        "| env | name | seeds | steps | final | each seed | reached 1 | in steps |",
        "| Env-v0 | ppo | 1 | 100 | 1.00 | 1.00 | 1 of 1 | 100 |",
    ]


@pytest.mark.parametrize(
    "flags",
    [{"init_from": 5}, {"given": [1]}, {"sources": {"init_from": 1}, "init_from": "a"}],
)
def test_one_bad_folder_is_named_and_the_others_are_drawn(flags, capsys):
    write_run(1, seed=1)
    write_run(2, seed=2, **flags)
    (write_run(3, seed=3) / "events.out.tfevents.mine.cleanpod").write_text("junk")
    write_run(4, seed=4).rename("runs/caf\udce9")
    assert finals() == {"ppo": [1, 4]}
    assert capsys.readouterr().err.count("left out") == 2
