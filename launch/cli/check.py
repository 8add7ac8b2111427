"""`syncline check`: the survey that comes before a run, and no run."""

import os
from pathlib import Path

from msgspec import structs

from ...protocol.errors import UsageError
from ...protocol.text import printable
from ..agent.transfer import WorkingFiles
from ..hosts.plan import Plan
from ..hosts.remote import Remote, raise_problems
from ..run.directory import Record, RunDirectory
from ..run.needs import size_of_parameters
from ..run.sizing import judge_hosts, stored_sizes
from ..run.survey import Survey


async def check_hosts(plan: Plan, parameters: str | None = None, keep: int | None = None) -> None:
    """Print a line for each host that is ready, and raise the problems of the others."""
    states = [] if parameters is None else [size_of_parameters(parameters)]
    run = RunDirectory(Path(plan.directory)) if plan.directory else None
    record = run.read() if run else Record(id="check")
    # A run that resumes keeps its shards where they are.
    survey = Survey(_without_copying(plan) if plan.copy else plan, Record(id="check", shards=record.shards))
    try:
        await survey.take()
        if run and not states:
            states = await stored_sizes(run, record, survey)
        verdicts = await judge_hosts(plan, record, survey, states, keep) if states else {}
    finally:
        await survey.close()
    for remote in survey.remotes:
        if verdict := verdicts.get(remote):
            remote.problems += verdict.problems
            survey.notes += verdict.notes
        if not remote.problems:
            needs = f"; {verdict.summary}" if verdict else ""
            print(printable(f"{remote.name}: {_describe(remote, survey, plan)}{needs}"))
    raise_problems(survey.remotes)
    if survey.links and survey.links.rates:
        print(printable(f"Links, in their slower direction: {survey.links.describe(survey.links.rates)}."))
    for note in survey.notes:
        print(printable(note))
    if verdicts:
        print("Gradients, the optimizer's state and activations are not counted.")


def _without_copying(plan: Plan) -> Plan:
    """A check leaves nothing on the hosts. What would be copied is looked for here."""
    working = WorkingFiles(Path.cwd())
    for note in working.notes:
        print(printable(note))
    files = working.files
    script = os.fsdecode(plan.command[0]) if plan.command else ""
    if script.endswith(".py") and not os.path.isabs(script) and Path(os.path.abspath(script)) not in files:
        raise UsageError(f"{script} is not among the files that --copy sends from {Path.cwd()}.")
    hosts = [host if plan.shares_files(host) else structs.replace(host, directory="/") for host in plan.hosts]
    return structs.replace(plan, hosts=hosts, copy=False, command=[])


def _describe(remote: Remote, survey: Survey, plan: Plan) -> str:
    hello = remote.pipe.hello
    found = f"syncline {hello.version} in {hello.python}"
    if not plan.invite and remote not in survey.routes:
        return f"{found}; its way to the broker could not be tried"
    shards = sum(shard.remote is remote for shard in survey.shards)
    roles = [_count(remote.host.slots or 0, "worker"), _count(shards, "shard")]
    way = f", broker at {survey.routes[remote]}" if not plan.invite and not plan.is_private else ""
    return f"ok, {', '.join(roles)}, {found}{way}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
