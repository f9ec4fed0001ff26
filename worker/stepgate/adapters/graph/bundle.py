"""Opens a saved run again, with no session."""

from stepgate.adapters.bundle import Bundle
from stepgate.adapters.graph.frame import GraphFrame
from stepgate.adapters.graph.history import RunKind
from stepgate.adapters.graph.packing import Unpacker
from stepgate.graph.framework.flow import loop_of
from stepgate.graph.framework.state import SessionState
from stepgate.graph.runtime.executor import PlanRun
from stepgate.graph.runtime.plan import ExecutionPlan
from stepgate.graph.runtime.schedule import Schedule


def load(bundle: Bundle) -> GraphFrame:
    """Return a frame that computes the saved run again. If an op fails, `error` says how."""
    from stepgate import tf

    unpacker = Unpacker(bundle.content["graph"], bundle.arrays)
    saved = {name: unpacker.value(value) for name, value in bundle.content["run"].items()}
    state = SessionState(unpacker.graph)
    plan = ExecutionPlan(state, Schedule(**saved["schedule"]))
    run = PlanRun(plan, state, saved["feeds"])
    run.reached, run.failed, run.overrides = saved["reached"], saved["failed"], saved["overrides"]
    run.loop_records = []
    for op, result in saved["recorded"]:
        if loop_of(op.flow) is None:
            run.values[plan.steps[plan.position[op]].out] = result
        else:
            run.loop_records.append((op, result))
    for op, value in saved["variables"].items():
        state.cell(op).write(value)
    frame = GraphFrame(run, RunKind(plan), lambda: bundle.step)
    frame.error = frame.replay().error
    if run.failed is not None and run.failed.op_def.stateful:
        frame.error = tf.errors.OpError(None, run.failed, f"(as saved) {saved['error']}")
    return frame
