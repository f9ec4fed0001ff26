"""What the console says of an Inf that no check has tripped on."""

import pytest

from stepgate_server.commands.handlers.outline import MAX_SUMMARISED


def test_why_blames_no_update_for_a_mask(held):
    _, console = held("masked.alone")
    console("step 3")
    (found,) = console("why mask")["findings"]
    assert found["step"] == 3 and "When that got there was not seen" in found["message"]


@pytest.mark.parametrize("spare", [0, MAX_SUMMARISED])
def test_an_inf_in_another_ranks_shard_is_marked_and_traced_there(held, spare):
    _, console = held("masked.sharded", spare, ranks=2)
    console("step")
    assert any(row["bad"] for row in console("graph / --rank 0")["graph"] if "table" in row["name"])
    console("focus 0")
    assert console("why table")["findings"][0]["rank"] == 1
