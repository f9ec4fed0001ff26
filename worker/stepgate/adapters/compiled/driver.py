"""Take one compiled step past the agent."""

from collections.abc import Iterable

from stepgate.adapters.compiled.frame import CompiledFrame, StepStage
from stepgate.adapters.compiled.tracing import WholeStepWriter
from stepgate.adapters.drops import Drops
from stepgate.agent.agent import Agent
from stepgate.agent.interface import Verdict
from stepgate.agent.log import warn
from stepgate_common.frame import Node


def run_step(agent: Agent, frame: CompiledFrame, drops: Drops, epoch: int | None = None) -> None:
    """Run the frame's step, whatever becomes of the debugger. `epoch` holds once it is done."""
    agent.run(frame)
    traced = None
    with agent.containment:
        if agent.trace is not None:
            traced = WholeStepWriter(agent.trace, frame)
        if agent.wants_ops:
            _report(agent, frame, frame.upcoming())
        # A console that asks for any of these has opted in to a copy of the old state.
        if agent.active:
            skips = agent.skipping or agent.skips_bad_steps
            frame.prepare(agent.wants_ops or agent.may_hold_at_gate or skips)
    if frame.has_peers:
        agent.collective("the step's collectives")
    try:
        frame.execute()
    except frame.end_of_input:
        agent.run_undone()
        raise
    except Exception as error:
        frame.stage = StepStage.FAILED
        agent.failed(frame, error)
        raise
    frame.stage = StepStage.RAN
    with agent.containment:
        if agent.active:
            _finish(agent, frame, drops, epoch, traced)


def _report(agent: Agent, frame: CompiledFrame, nodes: Iterable[Node]) -> None:
    for node in nodes:
        agent.op(frame, node)
        if not agent.wants_ops:
            return


def _finish(
    agent: Agent,
    frame: CompiledFrame,
    drops: Drops,
    epoch: int | None,
    traced: WholeStepWriter | None,
) -> None:
    sentinels = frame.check()
    agent.collective_done()
    if agent.wants_ops:
        _report(agent, frame, frame.afterwards())
        sentinels = frame.check()  # A console may have changed it.
    if sentinels is None:
        frame.stage = StepStage.OVER
        agent.run_done(frame)
        return
    if sentinels.dropped:
        sentinels = drops.judge(sentinels, agent.step, hunting=agent.hunting)
    else:
        drops.applied()
    if sentinels.bad and not sentinels.dropped and agent.trip_is_news:
        sentinels = frame.explained(sentinels)
    if agent.before_update(frame, sentinels) is Verdict.SKIP:
        if frame.reversible:
            frame.drop_update()
        else:
            warn(f"step {agent.step} was not skipped: the state before it was not kept.")
    frame.stage = StepStage.OVER
    if epoch is not None:
        agent.set_epoch(epoch)
    if traced is not None:
        traced.finish(sentinels)
    agent.step_done(frame)
