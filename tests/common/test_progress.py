import logging
import time

from dgl_dgcnhn.common.progress import logging_to_stderr, progress_bar


def test_in_a_log_file_progress_is_a_whole_line_now_and_then(capsys, monkeypatch):
    clock = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    with logging_to_stderr(logging.INFO):
        list(progress_bar(range(9), desc="quick", mininterval=0))
        for _ in progress_bar(range(9), desc="slow", mininterval=0):
            clock[0] += 11
    lines = capsys.readouterr().err.split("\n")
    assert [line.partition(" after")[0] for line in lines] == ["slow: 3 of 9", "slow: 6 of 9", "slow: 9 of 9", ""]
