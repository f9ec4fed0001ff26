"""Commands that show a value: `pt`, `pf` and `eval`."""

import math
import re

from stepgate_common.errors import StepgateError
from stepgate_common.inspection import display
from stepgate_common.inspection.nodes import NodeIndex
from stepgate_common.language.command_line import as_typed
from stepgate_common.language.expressions import tensor_names
from stepgate_common.language.python import ScriptTensor, parse_python
from stepgate_common.tensors.codec import decode
from stepgate_common.tensors.stats import COUNTS
from stepgate_protos.v1.console_pb2 import BLOCK_KIND_TENSOR
from stepgate_protos.v1.inspect_pb2 import PreviewQuery, Query, ScriptQuery
from stepgate_server.commands.blocks import Block, block, download, record, some_of, text
from stepgate_server.commands.call import Call
from stepgate_server.commands.handlers.frames import ask_script, kept_frames
from stepgate_server.commands.table import RANK, Option, command, whole_number

MAX_RANGES = 16


def _ranges(word: str) -> list[float]:
    try:
        bounds = [float(part) for part in re.split(r"[\[\],\s]+", word) if part]
    except ValueError:
        bounds = []
    pairs = list(zip(bounds[::2], bounds[1::2], strict=False))
    ordered = all(low <= high for low, high in pairs) and not any(map(math.isnan, bounds))
    if not 0 < len(pairs) <= MAX_RANGES or len(bounds) % 2 or not ordered:
        raise ValueError(f"[LOW,HIGH], or a list of up to {MAX_RANGES} such as [[-inf,-1],[1,inf]]")
    return bounds


_WHOLE = Option("-a --all", "Show every element.")
_WRITE = Option("-w --write_path", "Save it as .npy, on the console's machine.", "FILE")
PRINTING = [
    _WHOLE,
    Option("-s --numeric_summary", "Add counts by class, and min, max, mean and std."),
    Option("-r --ranges", "Highlight and count the elements in these ranges.", "[LO,HI]", _ranges),
    Option(
        "-n --number",
        "Which value of an op that ran many times: only 0, the latest.",
        "I",
        whole_number,
    ),
    _WRITE,
    RANK,
]


def name_and_slice(index: NodeIndex, words: list[str]) -> tuple[str, str]:
    """Split NAME[SLICE]. Names may hold brackets themselves, so the longest that exists wins."""
    typed = " ".join(words).replace("`", "")
    cuts = [len(typed), *(place for place in reversed(range(len(typed))) if typed[place] == "[")]
    known = (cut for cut in cuts if typed[:cut] in index.producer or typed[:cut] in index.by_name)
    cut = next(known, cuts[-1])
    return index.tensor(typed[:cut].strip()).name, typed[cut:]


async def print_tensor(call: Call, name: str, subscript: str) -> list[Block]:
    if call.options["number"]:
        raise StepgateError(
            "Only an op's latest value is kept. To see each turn of a loop, "
            f"`break {name}` and `continue`."
        )
    return await _show(call, f"`{name}`{subscript}" if subscript else name, name + subscript)


async def show_variable(call: Call, tensor: ScriptTensor) -> list[Block]:
    return await _show(call, str(tensor), tensor.expression)


async def as_variable(call: Call, typed: str, otherwise: StepgateError) -> ScriptTensor:
    """For a name that no op has, return the script's own tensor of that name, or else raise."""
    try:
        parse_python(typed)
        if kept_frames(call) is not None:
            raise otherwise
    except StepgateError:
        raise otherwise from None
    query = ScriptQuery(frame=call.frame, expression=typed)
    if (answer := await ask_script(call, call.held_worker(), query)).unknown or answer.graph_tensor:
        raise otherwise
    return ScriptTensor(call.frame, call.libraries, typed)


async def tensor_named(call: Call, name: str, typed: str) -> str:
    """Return `name` if it is an op's, and otherwise that of the script's tensor."""
    try:
        (await call.index()).tensor(name)
    except StepgateError as error:
        return str(await as_variable(call, typed, error))
    return name


async def _show(call: Call, expression: str, label: str) -> list[Block]:
    options, worker = call.options, call.held_worker()
    ranges = options.get("ranges") or ()
    query = PreviewQuery(
        expression=expression, whole=bool(options["all"]), ranges=ranges, width=call.columns
    )
    if not ScriptTensor.named(expression) and await (shards := call.shards()).are_in(expression):
        preview = await shards.preview(query)
    else:
        preview = (await worker.ask(Query(preview=query))).preview
    preview.stats.name = label
    stats, spans = display.stats_row(preview.stats), list(preview.highlights)
    data = {
        "name": label,
        "rank": worker.rank,
        "run": worker.status.position.run,
        "dtype": stats["dtype"],
        "shape": stats["shape"],
        "text": preview.text or preview.stats.unavailable,
        "highlights": list(zip(spans[::2], spans[1::2], strict=False)),
        "values": decode(preview.value).tolist() if preview.value else None,
        "stats": stats,
    }
    blocks = [block(BLOCK_KIND_TENSOR, "tensor", data)]
    if preview.stats.unavailable:
        if options["write_path"]:
            raise StepgateError(f"{label} has no value to save: {preview.stats.unavailable}")
        return blocks
    if ranges:
        blocks.append(
            text(f"{preview.in_range:,} of {preview.stats.count:,} are in range.", "note")
        )
    if options.get("numeric_summary"):
        blocks.append(record("summary", {key: stats[key] for key in COUNTS + display.MOMENTS}))
    if options["write_path"]:
        blocks.append(download(options["write_path"], expression, worker.rank))
    return blocks


@command(
    "pt print_tensor",
    "inspection",
    "TENSOR[SLICE]",
    options=PRINTING,
    examples=[
        "pt loss",
        "pt Softmax:0[3, :5]",
        "pt dense/kernel -s -r [-0.01,0.01]",
        "pt x -w x.npy",
    ],
    words=(1, None),
    completes="tensor",
)
async def pt(call: Call) -> list[Block]:
    """Print a tensor, or a slice of it. The worker slices it, so its size does not matter.

    A sharded tensor is put together from the ranks that are held. A name that no op has is looked
    for among the script's variables, as it is by `hist` and `eval`.
    """
    index = await call.index()
    try:
        name, subscript = name_and_slice(index, call.words)
    except StepgateError as error:
        return await show_variable(call, await as_variable(call, as_typed(call.words), error))
    return await print_tensor(call, name, subscript)


@command(
    "pf print_feed",
    "inspection",
    "TENSOR[SLICE]",
    options=PRINTING,
    examples=["pf x", "pf x[0]"],
    words=(1, None),
    completes="tensor",
)
async def pf(call: Call) -> list[Block]:
    """Print a value that was fed to the run."""
    index = await call.index()
    name, subscript = name_and_slice(index, call.words)
    if name not in index.info.feeds:
        fed = some_of(index.info.feeds) or "nothing"
        raise StepgateError(
            f"{name} was not fed to this run, which was fed {fed}. Try `pt {name}`."
        )
    return await print_tensor(call, name, subscript)


@command(
    "eval ev",
    "inspection",
    "EXPRESSION",
    options=[_WHOLE, _WRITE, RANK],
    examples=["eval np.sum(`loss/Log:0`)", "eval max(abs(`dense/kernel:0`), axis=0)"],
    words=(1, None),
    completes="tensor",
)
async def eval_(call: Call) -> list[Block]:
    """Compute an expression over tensors, at the worker.

    Put tensor names in backticks. The language is arithmetic, slicing and common numpy functions;
    it is not Python.
    """
    expression = " ".join(call.words)
    names = {name: await tensor_named(call, name, name) for name in tensor_names(expression)}
    meant = re.sub("`([^`]*)`", lambda m: f"`{names.get(m[1].strip(), m[1])}`", expression)
    return await _show(call, meant, expression)
