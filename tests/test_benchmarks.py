"""The arithmetic of `benchmarks/speed.py`. Nothing here is timed."""

import speed


def test_speed_leaves_out_the_warm_up_and_the_last_cycle():
    ends = list(zip(range(100, 900, 100), [50, 60, 62, 64, 66, 68, 70, 70.1]))
    assert speed.steady_speed(ends) == 50


def test_ratios_are_taken_within_each_round():
    peer = [speed.Measurement(rate, 1, 10) for rate in (100, 200, 400)]
    ours = [speed.Measurement(*run) for run in [(300, 9, 20), (200, 4, 30), (800, 2, 20)]]
    table = speed.report({"peer": peer, "ours": ours})
    assert table.splitlines()[-1] == "| ours | 300 | 2.00 (1.00-3.00) | 9.0 | 3.0 | 30 |"
