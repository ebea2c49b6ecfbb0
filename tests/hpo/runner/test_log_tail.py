import pytest

from trialyard.hpo.runner.process import LogTail

BAR = b"\r 40%|####      | 2/5 [00:01<00:02, 1.50it/s, loss=3]"


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (b"one\r\n\ntwo [00:01, x]\n", ["one", "two [00:01, x]"]),
        (BAR * 3 + b"\n", []),
        (BAR + b"epoch done\n", ["epoch done"]),
        (BAR + b"\r      \rby tqdm.write\n" + BAR, ["by tqdm.write"]),
        (b"flood\n" * 9000 + b"last\n", ["[...]", *["flood"] * 1364, "last"]),
    ],
    ids=range(5),
)
def test_whole_lines_are_shown_and_progress_bars_are_not(tmp_path, written, shown):
    (tmp_path / "log").write_bytes(written)
    with (tmp_path / "log").open("rb") as file:
        assert LogTail(file).rest() == shown
