"""What the page is drawn from: `graph`, `plot --spread`, samples of tensors, and downloads."""

import io

import numpy as np
import pytest

from stepgate_client import CommandError
from stepgate_client.web.link import PageConnection
from stepgate_client.web.sampling import MAX_COLUMNS, MAX_ROWS, SliceAxes, count_bins, sample
from stepgate_common.language.expressions import evaluate
from stepgate_server.commands.handlers.outline import MAX_CHILDREN, MAX_SUMMARISED
from tests.support.toy import ToyJob
from tests.web.view import zero_at


@pytest.mark.parametrize("width", [130, MAX_SUMMARISED + 1])
def test_graph_folds_by_scope_and_follows_the_fault(lab, width):
    extra = {f"wide/c{n}": np.ones(1) for n in range(width)}
    extra |= {"layer/mask": np.ones(1), "net.0.weight": np.ones(1), "net.0.bias": np.array(np.inf)}
    server = lab.server()
    lab.own(ToyJob(server.address, batch=zero_at(0, 2), extra=extra))
    console = lab.console(server)
    console("wait")
    console("continue")

    result = console("graph")
    rows = {row["name"]: row for row in result["graph"]}
    assert result["fault"]["path"] == ["layer/log", "loss"]
    assert rows["layer/"]["open"] and rows["layer/log"]["first_bad"]
    assert rows["loss"]["inputs"] == ["layer/log", "w"]
    assert (rows["net/"]["bad"], rows["wide/"]["bad"], rows["wide/"]["ops"]) == (True, False, width)
    assert console("graph /")["fault"]["path"] == ["layer/", "loss"]

    rows = {row["name"]: row for row in console("graph net.0 wide --all")["graph"]}
    assert rows["net.0/"]["open"] and rows["net.0.bias"]["bad"] and rows["net.0.bias"]["depth"] == 2
    assert rows["wide/..."]["ops"] == width - MAX_CHILDREN
    with pytest.raises(CommandError, match="No scope is named 'nothing'"):
        console("graph nothing")


def test_spread_sums_up_every_rank(lab):
    server = lab.server()
    lab.own(ToyJob(server.address, ranks=9))
    console = lab.console(server)
    console("wait")
    console("watch x")
    console("step 3")
    result = console("plot x -s min --spread")
    first = {one["name"]: one["values"][0] for one in result["series"]}
    assert first == {"x:0 min": 2, "lowest": 2, "median": 3, "highest": 3}
    assert result["recorded"]["names"] == ["loss", "step_time", "host_memory", "x:0"]
    highest = console("plot x -s max --spread")["series"][-1]
    assert (highest["steps"], highest["values"]) == ([0, 1, 2], [10, 10, 10])


def test_a_pages_files_go_to_the_browser_and_not_to_disk(lab, tmp_path):
    server, delivered = lab.server(), {}
    lab.own(ToyJob(server.address))
    link = lab.own(PageConnection(server.address, delivered.__setitem__))
    for line in ("wait", "step", f"pt x -w {tmp_path}/x.npy"):
        assert not link.finish(line, link.start(line)).error
    assert np.load(io.BytesIO(delivered["x.npy"])).tolist() == [2, 3]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("shape", [(5000,), (501, 1003), (97, 3, 11, 7)])
def test_a_lone_nan_shows_between_the_samples(shape):
    tensor = np.ones(shape, np.float32)
    tensor.flat[1], tensor.flat[-2] = np.nan, -np.inf
    found = sample(lambda wanted: evaluate(wanted, lambda _: tensor), "`t`", shape, bad=True)
    grid = found.values
    np.testing.assert_array_equal(tensor.flat[found.offsets], grid)
    assert grid.shape[0] <= MAX_ROWS and grid.shape[1] <= MAX_COLUMNS
    assert np.isnan(grid[0, 0]) and np.isneginf(grid[-1, -1])
    assert np.count_nonzero(grid != 1) == 2


@pytest.mark.parametrize(
    "keys", [(), np.s_[-1,], np.s_[..., 2], np.s_[1:, None, ::-2], np.s_[np.array(1), ..., 4:99]]
)
def test_a_slices_elements_are_found_in_their_tensor(keys):
    tensor = np.arange(120).reshape(4, 5, 6)
    axes, taken = SliceAxes.of(tensor.shape, keys), tensor[keys].ravel().tolist()
    assert [tensor[tuple(axes.index(offset))] for offset in range(len(taken))] == taken


@pytest.mark.parametrize(
    ("values", "counts"),
    [([0, 1, 4, np.nan], [2, 1]), ([-1e308, 1e308], [1, 1]), ([7, 7], [2, 0]), ([np.inf], [])],
)
def test_any_range_can_be_counted(values, counts):
    edges, counted = count_bins(np.array(values, float), 2)
    assert counted == counts and np.isfinite(edges).all()
