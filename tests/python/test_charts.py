"""TensorBoard's own reader, which verifies the checksums, judges the event files."""

import json
import math
from xml.etree import ElementTree

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from fullbore import charts
from fullbore.charts import Charts
from fullbore.charts.plot import Curve, draw


def line(step, **changes):
    figures = {"loss": 8 / step, "grad_norm": step / 4, "lr": 0.5, "tokens": 100, "seconds": 0.25}
    return {"step": step, "peak_memory_bytes": [1024, 4096]} | figures | changes


def run(out, lines, resumed_from=0):
    kept = Charts(out, resumed_from, warn=pytest.fail)
    for each in lines:
        kept.add(each)
    kept.close()


def events_of(out):
    files = sorted((out / "tensorboard").glob("*tfevents*"))
    return [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]


def scalars_of(out):
    """All that the files hold, whether or not a reader would discard it."""
    scalars = {}
    for event in events_of(out):
        for value in event.summary.value:
            scalars.setdefault(value.tag, []).append((event.step, value.simple_value))
    return scalars


def shapes(svg, tag):
    found = ElementTree.fromstring(svg).findall(f".//{{*}}{tag}")
    return [[tuple(map(float, point.split(","))) for point in each.get("points").split()] for each in found]


def plotted(svg):
    """The points of each line, read off against the labels of the axes."""
    texts = ElementTree.fromstring(svg).findall("{*}text")
    across = [(t.get("x"), t.text.replace(",", "")) for t in texts if t.get("text-anchor") == "middle"]
    up = [(t.get("y"), t.text) for t in texts if t.get("dy")]

    def read(place, ticks):
        start, low, end, high = map(float, (*ticks[0], *ticks[-1]))
        return low + (high - low) * (place - start) / (end - start)

    return [[(read(x, across), read(y, up)) for x, y in points] for points in shapes(svg, "polyline")]


def near(points, **tolerance):
    return [pytest.approx(point, **(tolerance or {"abs": 0.01})) for point in points]


def test_scalars_and_curves_leave_out_nulls(tmp_path):
    run(tmp_path, [line(1), line(2, loss=None, grad_norm=None), line(4, val_loss=3.5, grad_norm=1e300)])
    assert scalars_of(tmp_path) == {
        "loss": [(1, 8), (4, 2)],
        "val_loss": [(4, 3.5)],
        "grad_norm": [(1, 0.25), (4, math.inf)],
        "lr": [(1, 0.5), (2, 0.5), (4, 0.5)],
        "tokens_per_second": [(1, 400), (2, 400), (4, 400)],
        "peak_memory_bytes": [(1, 4096), (2, 4096), (4, 4096)],
    }
    assert plotted((tmp_path / "loss.svg").read_text()) == [near([(1, 8), (4, 2)]), near([(4, 3.5)])]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["loss.svg", "tensorboard"]


def test_steps_of_several_bytes(tmp_path):
    steps = [127, 128, 16384, 2**40]
    run(tmp_path, map(line, steps))
    assert [step for step, _ in scalars_of(tmp_path)["loss"]] == steps


def test_the_metrics_of_a_real_run(train, tmp_path):
    assert train().code == 0
    lines = [json.loads(text) for text in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    run(tmp_path / "run", [], resumed_from=3)
    scalars = scalars_of(tmp_path / "run")
    assert scalars.keys() == {"loss", "grad_norm", "lr", "tokens_per_second", "peak_memory_bytes"}
    assert scalars["loss"] == near([(each["step"], each["loss"]) for each in lines], rel=1e-6)


def test_a_resumed_run_has_each_step_once(tmp_path):
    first = [line(step, loss=step) for step in range(1, 6)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in first) + '{"ste')
    run(tmp_path, first[:2] + first[3:])
    watching = EventAccumulator(str(tmp_path / "tensorboard")).Reload()

    run(tmp_path, [line(4, loss=2.5)], resumed_from=3)
    expected = [(1, 1), (2, 2), (3, 3), (4, 2.5)]
    assert scalars_of(tmp_path)["loss"] == expected
    assert plotted((tmp_path / "loss.svg").read_text()) == [near(expected)]
    assert [event.step for event in watching.Reload().Tensors("loss")] == [1, 2, 3, 4]
    times = [event.wall_time for event in events_of(tmp_path) if event.summary.value]
    assert times[2] - times[0] == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize("resumed_from", [0, 3])
def test_with_no_lines_to_start_from_it_replaces_only_its_own_files(tmp_path, resumed_from):
    for _ in range(3):
        run(tmp_path, [line(1)])
    other = tmp_path / "tensorboard/events.out.tfevents.1700000000.host"
    other.touch()
    run(tmp_path, [], resumed_from)
    assert (scalars_of(tmp_path), other.exists(), (tmp_path / "loss.svg").exists()) == ({}, True, False)
    assert len(list(other.parent.iterdir())) == 3


def test_the_files_are_written_at_first_and_then_every_few_seconds(tmp_path, monkeypatch):
    kept = Charts(tmp_path, 0, warn=pytest.fail)
    counts = []
    for step, second in enumerate([0, 1, 2, 10, 11], start=1):
        monkeypatch.setattr(charts.time, "monotonic", lambda now=second: now)
        kept.add(line(step))
        (points,) = plotted((tmp_path / "loss.svg").read_text())
        assert len(scalars_of(tmp_path)["loss"]) == len(points)
        counts.append(len(points))
    kept.close()
    assert counts == [1, 1, 1, 4, 4]


@pytest.mark.parametrize("obstacle", ["tensorboard", ".loss.svg.partial/file"])
def test_a_file_that_cannot_be_written_gets_one_warning(tmp_path, obstacle):
    (tmp_path / obstacle).parent.mkdir(exist_ok=True)
    (tmp_path / obstacle).touch()
    warnings = []
    kept = Charts(tmp_path, 0, warnings.append)
    kept.add(line(1))
    kept.add(line(2))
    kept.close()
    assert [obstacle.split("/")[0] in warning for warning in warnings] == [True]


def test_a_long_curve_is_a_small_picture_that_keeps_its_extremes():
    curve = Curve("<training>")
    for step in range(1, 50_001):
        curve.add(step, 8 if step == 30_000 else 6 - step / 10_000)
    svg = draw([curve], "a & b")
    assert len(svg) < 20_000
    (points,) = plotted(svg)
    assert [value for _, value in points] == near([6 - step / 10_000 for step, _ in points], abs=0.06)
    (band,) = plotted(svg.replace("polyline", "ignored").replace("polygon", "polyline"))
    assert max(band, key=lambda point: point[1]) == pytest.approx((30_000, 8), rel=0.01)


@pytest.mark.parametrize("values", [[0], [3], [2, 2], [-3, -1], [1e-30, 2e-30], [5, 1e38], [5, 1e38, 1]])
def test_any_values_can_be_drawn(values):
    curve = Curve("training")
    for step, value in enumerate(values, start=1):
        curve.add(step, value)
    svg = draw([curve], "")
    (points,) = shapes(svg, "polyline")
    assert all(0 < x < 720 and -20 < y < 400 for x, y in points)
    assert plotted(svg)[0][-1] == pytest.approx((len(values), values[-1]), rel=0.01, abs=0.01)
