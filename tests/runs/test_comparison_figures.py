"""What the figures of a comparison show, read from their artists."""

import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

import curvgan
from curvgan._runs.comparison import figures

LONG = "consensus --gamma 1 --base rmsprop --max-grad-norm 10 --a-further-option 3"


@pytest.fixture(scope="module")
def ring(tmp_path_factory):
    options = {"data": "ring", "width": 4, "steps": 2, "seeds": 1, "count": 100, "evaluations": 1, "quiet": True}
    out = tmp_path_factory.mktemp("ring")
    return curvgan.compare(
        "mlp", {LONG: "consensus", "Adam": "adam"}, rates=[1e-3, 1e-2], rank_by="kid", out=out, **options
    )


def assert_titles_are_whole(plot):
    FigureCanvasAgg(plot).draw()
    boxes = [axes.title.get_window_extent() for axes in plot.axes if axes.get_title()]
    assert all(plot.bbox.contains(*box.min) and plot.bbox.contains(*box.max) for box in boxes)
    assert not any(first.overlaps(second) for place, first in enumerate(boxes) for second in boxes[:place])


def test_points_are_shown_beside_the_real_ones_on_the_same_axes(ring):
    plot = ring.figure("samples")
    assert_titles_are_whole(plot)
    real, *generated = plot.axes
    assert real.get_title() == "real data"
    assert np.linalg.norm(real.collections[0].get_offsets(), axis=1) == pytest.approx(1, abs=0.1)
    assert len({(axes.get_xlim(), axes.get_ylim()) for axes in plot.axes}) == 1
    assert [len(axes.collections[1].get_offsets()) > 100 for axes in generated] == [True, True]
    assert any("--a-further-option" in axes.get_title() for axes in generated)


def test_images_are_shown_beside_real_ones(tmp_path):
    options = {"width": 2, "steps": 1, "seeds": 1, "count": 12, "evaluations": 1, "quiet": True}
    plot = curvgan.compare(methods={LONG: "adam", f"{LONG}0": "sgd"}, out=tmp_path, **options).figure("samples")
    assert_titles_are_whole(plot)
    assert [axes.get_title() == "real data" for axes in plot.axes] == [True, False, False]


def test_trials_that_stored_only_pictures_are_still_shown(ring, tmp_path):
    summary = ring.to_dict()
    for number, run in enumerate(summary["runs"]):
        shutil.copytree(run["folder"], folder := tmp_path / str(number), ignore=shutil.ignore_patterns("points.npz"))
        run["folder"] = str(folder)
    assert Path(ring.runs[0]["folder"], "points.npz").exists()
    assert [len(axes.images) for axes in figures.samples(summary).axes] == [1, 1]


def with_scores(summary, last):
    summary = copy.deepcopy(summary)
    for run, cell, score in zip(summary["runs"], summary["table"], last, strict=True):
        run["curve"][0]["score"] = 5.0
        run["curve"][-1]["score"] = run["score"] = cell["median"] = cell["least"] = cell["most"] = score
        cell |= {"survived": int(score < 1), "best": score < 0}
    return summary


def test_a_negative_kid_is_drawn_below_zero(ring):
    summary = with_scores(ring.to_dict(), [-0.002, 0.3, -0.004, 4.0])
    for plot in (figures.curves(summary), figures.sensitivity(summary)):
        axes = plot.axes[0]
        assert {-0.002, -0.004} <= {float(y) for line in axes.lines for y in line.get_ydata()}
        assert axes.get_ylim()[0] < -0.004
        assert axes.get_yscale() == "symlog"
        assert axes.get_ylabel() == "KID on raw values"


def test_the_map_of_rates_has_a_colour_bar_and_a_key(ring):
    plot = figures.rates(with_scores(ring.to_dict(), [-0.002, 0.3, -0.004, 4.0]))
    axes, bar = plot.axes
    assert bar.get_ylim() == pytest.approx((-0.004, 0.3))
    assert "lower is" in bar.get_ylabel()
    assert len(axes.patches) == 1
    assert "did not survive" in plot.legends[0].texts[0].get_text()
    assert_titles_are_whole(plot)
