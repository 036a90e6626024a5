"""The flags for a closed loop of agents, and where its sessions come from."""

from collections.abc import Sequence
from pathlib import Path

import click

from warmroute.cli.common import Failed, Seconds, show_warnings
from warmroute.config.document import printable
from warmroute.workload import recorded_agents, session_files
from warmroute.workload.agents import Agents
from warmroute.workload.generated_agents import coding_agents
from warmroute.workload.item import Item

BUILT_IN = "agent"
# Someone who has been away for longer is not at work. Published sessions have pauses of a day.
CUT_SECONDS = 300.0

cut_option = click.option(
    "--cut-pauses",
    type=Seconds(),
    help=f"Shorten agents' longer pauses between turns to this.  [default: {CUT_SECONDS:g}]",
)


def names_agents(name: str) -> bool:
    """Whether a workload's name stands for sessions, which have no times of arrival."""
    return name == BUILT_IN or session_files.holds_sessions(Path(name))


def load(name: str) -> Agents:
    """For a name that `names_agents` accepts."""
    return coding_agents() if name == BUILT_IN else from_files(Path(name))


def from_files(path: Path) -> Agents:
    try:
        return session_files.read(path)
    except session_files.SessionFileError as error:
        raise Failed(printable(str(error), 600)) from None


def of_trace(name: str, trace: Sequence[Item]) -> Agents:
    agents = recorded_agents.agents_of(trace)
    if len(agents.sessions) == len(trace):
        raise Failed(
            f'--sessions: "{printable(name, 200)}" has no sessions. Give the workload {BUILT_IN},'
            " session files, or a recording in which prompts continue earlier ones"
        )
    if not any(item.duration or item.pause for item in trace):
        show_warnings([f"{name} does not say when answers ended, so its pauses include them"])
    return agents


def fitted(name: str, agents: Agents, most_tokens: int, cut_seconds: float | None) -> Agents:
    """With long pauses cut, and without the turns that no server could take."""
    kept, limit = agents.within(most_tokens), f"the {most_tokens:,} tokens that a server takes"
    if not kept.sessions:
        raise Failed(f"every turn of {printable(name, 200)} is longer than {limit}")
    if left_out := agents.turn_count - kept.turn_count:
        share = f"{left_out:,} of {agents.turn_count:,} turns"
        show_warnings([printable(f"{name}: left out {share}, which are longer than {limit}")])
    return kept.with_pauses_cut(cut_seconds or CUT_SECONDS)
