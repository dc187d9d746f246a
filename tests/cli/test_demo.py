import dataclasses
import functools
import re
import warnings

import pytest
import torch
from matplotlib.image import imread

import dither
from dither._estimators import _estimator
from dither._study.demo import _data, _experiment
from dither.cli import main
from dither.errors import DitherWarning, DivergenceError


def run_demo(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["demo", *arguments])
    return stop.value.code


def figures(output, label):
    """Every table row with that label, as numbers for MAP, Bayes by Backprop and SGHMC."""
    rows = [line.split()[-3:] for line in output.splitlines() if line.startswith(f"  {label}")]
    return [[float(cell.rstrip("%")) for cell in row] for row in rows]


def as_set(rows):
    return {tuple(image.tolist()) for image in rows.x}


def test_no_scored_digit_is_trained_on_and_validation_avoids_the_held_out_ones():
    train, held_out = map(as_set, _data.digits())
    fewer, validation = map(as_set, _data.digits(validate=True))
    assert len(train) + len(held_out) == 1797
    assert not train & held_out
    assert not fewer & validation
    assert fewer | validation == train


def test_the_other_images_have_the_format_of_digits():
    x = _data.digits()[1].x
    others = _data.not_digits(x, seed=0)
    for images in others.values():
        assert images.shape == x.shape
        assert 0 <= images.min() < images.max() <= 1
    assert torch.equal(others["shuffled pixels"].sort().values, x.sort().values)
    assert not torch.equal(others["shuffled pixels"], x)
    assert others["letters"].mean().item() == pytest.approx(x.mean().item(), rel=0.25)


def test_the_findings_follow_the_figures():
    results = _experiment.run(epochs=2, validate=True, progress=False)
    for winner in results.methods:
        methods = [dataclasses.replace(m, nll=0.1 if m is winner else 0.2) for m in results.methods]
        assert (
            f"{winner.name} has the lowest NLL" in dataclasses.replace(results, methods=methods).findings()[0]
        )


def test_a_short_run_prints_saves_and_turns_warnings_into_notes(tmp_path, monkeypatch, capsys, recwarn):
    def fit(*arguments, real=dither.fit, **options):
        if options["method"] == "sghmc":
            warnings.warn("The run is short.", DitherWarning, stacklevel=1)
        return real(*arguments, **options)

    monkeypatch.setitem(vars(dither), "fit", fit)
    monkeypatch.setattr("dither._study.demo.run", functools.partial(_experiment.run, epochs=5, validate=True))
    monkeypatch.setattr(
        _estimator, "train", lambda *data, real=_estimator.train, **how: real(*data, **how | {"effort": 0.1})
    )
    monkeypatch.chdir(tmp_path)
    assert run_demo() == 0

    output, notes = capsys.readouterr()
    assert min(figures(output, "accuracy")[0]) > 30
    assert re.search(r"Bayes by Backprop: .*KL weight \d", output)
    assert re.search(r"SGHMC: .*temperature \d.*; not converged", output)
    assert "Note on SGHMC: The run is short." in notes
    assert not [warning for warning in recwarn if warning.category is DitherWarning]
    assert imread(tmp_path / "dither-demo" / "demo.png").std() > 0.05
    assert "body mass index" in (tmp_path / "dither-demo" / "report.html").read_text("utf-8")


def test_a_failed_run_exits_with_its_message(tmp_path, monkeypatch, capsys):
    def run():
        raise DivergenceError("Step 3 diverged.")

    monkeypatch.setattr("dither._study.demo.run", run)
    assert run_demo("--out", str(tmp_path)) == 1
    assert capsys.readouterr().err.endswith("Error: Step 3 diverged.\n")


@pytest.mark.slow
def test_the_demo_reads_digits_and_the_posteriors_doubt_other_images(tmp_path, capsys):
    assert run_demo("--out", str(tmp_path / "new" / "folder")) == 0
    output = capsys.readouterr().out
    assert min(figures(output, "accuracy")[0]) > 95
    assert max(figures(output, "NLL")[0]) < 0.25
    for kind in ("letters", "shuffled pixels", "noise"):
        (point, *posteriors), aurocs = figures(output, kind)
        assert max(posteriors) < point
        assert min(aurocs) > 0.8
    assert imread(tmp_path / "new" / "folder" / "demo.png").std() > 0.05
