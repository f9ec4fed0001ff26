"""`hist`: how a tensor's values are spread."""

from stepgate_common.errors import StepgateError
from stepgate_common.inspection import display
from stepgate_common.inspection.explain import count_bad
from stepgate_common.inspection.trace import is_bad
from stepgate_common.language.command_line import as_typed
from stepgate_protos.v1.console_pb2 import BLOCK_KIND_HISTOGRAM
from stepgate_server.commands.blocks import Block, block, text
from stepgate_server.commands.call import Call
from stepgate_server.commands.handlers.values import tensor_named
from stepgate_server.commands.table import RANK, Option, command, positive

MAX_BINS = 200
_DEFAULT_BINS = 15


@command(
    "hist",
    "inspection",
    "TENSOR",
    options=[Option("-b --bins", f"How many bins, up to {MAX_BINS}.", "N", positive), RANK],
    examples=["hist dense/kernel", "hist logits -b 30"],
    words=(1, 1),
    completes="tensor",
)
async def hist(call: Call) -> list[Block]:
    """Draw how a tensor's values are spread. The worker does the counting."""
    name, bins = call.words[0], call.options["bins"] or min(_DEFAULT_BINS, call.page_size)
    if bins > MAX_BINS:
        raise StepgateError(f"A histogram may have {MAX_BINS} bins. Ask for fewer.")
    name = await tensor_named(call, name, as_typed(call.words))
    stats = (await call.stats([name], bins=bins))[name]
    if not (counts := list(stats.histogram)):
        return [text(f"{stats.name} has no finite numbers to count: {display.summary_line(stats)}")]
    shares = [place / len(counts) for place in range(len(counts) + 1)]
    edges = [stats.min * (1 - share) + stats.max * share for share in shares]
    data = {"name": stats.name, "edges": edges, "counts": counts}
    left_out = [text(f"Not counted: {count_bad(stats)}.", "note")] * is_bad(stats)
    return [block(BLOCK_KIND_HISTOGRAM, "histogram", data), *left_out]
