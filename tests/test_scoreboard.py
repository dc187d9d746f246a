"""The scoreboard's quick form."""

import json
import math
import sys

import pytest

from benchmarks.scoreboard.__main__ import main


@pytest.mark.slow
def test_it_scores_each_contender_once_and_resumes(data_dir, tmp_path, monkeypatch, capsys):
    contenders = ["adamw", "ensemble", "mc_dropout", "laplace", "bbb", "ivon", "fit"]
    arguments = ["--quick", "--seeds", "1", "--tasks", "lstm", "transformer", "--contenders", *contenders]
    monkeypatch.setattr(sys, "argv", ["scoreboard", "--out", str(tmp_path), *arguments])
    main()
    written = (tmp_path / "quick" / "test.jsonl").read_text()
    rows = [json.loads(line) for line in written.splitlines()]
    assert len(rows) == 2 * (3 + 2 * 4) and all(math.isfinite(row["nll"]) for row in rows)
    main()
    assert (tmp_path / "quick" / "test.jsonl").read_text() == written
    assert "laplace, calibrated" in capsys.readouterr().out
