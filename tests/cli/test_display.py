import time

from mpc2c.cli.display import ConsoleObserver


def test_silent_stage_prints_status_lines_in_a_pipe(capsys):
    def wait_until_printed(expected):
        output, deadline = "", time.monotonic() + 60
        while expected not in output:
            assert time.monotonic() < deadline, output
            time.sleep(0.005)
            output += capsys.readouterr().out

    with ConsoleObserver(status_interval_s=0.01) as observer:
        wait_until_printed("load         running (")
        observer.started("sample")
        observer.progress("solving", 3, 1_200)
        wait_until_printed("sample       solving: 3 of 1,200 (")
        observer.started("build")
        wait_until_printed("build        running (")
