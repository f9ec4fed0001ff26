"""A rank that fails before its first run."""

from stepgate.agent.agent import Agent
from stepgate.agent.identity import Identity
from stepgate_common.transport.address import parse_address
from tests.rules.scene import CLOSED
from tests.support.processes import eventually


def test_it_is_the_cause_though_it_has_gone_before_its_peer_comes(address, console):
    for count, (rank, error) in enumerate([(1, KeyError("label")), (0, RuntimeError(CLOSED))], 1):
        agent = Agent([parse_address(address)], Identity("job", "launch", rank, 2), "toy")
        agent.crashed(error)
        agent.close()
        ended = [("ended", count)]
        eventually(
            lambda ended=ended: (
                [(j["state"], j["workers"]) for j in console("jobs")["jobs"]] == ended
            )
        )
    [finding] = console("findings")["findings"]
    assert (finding["kind"], finding["rank"], finding["subject"]) == ("exception", 1, "KeyError")
    assert finding["consequences"] == ["the collective then failed on rank 0"]
