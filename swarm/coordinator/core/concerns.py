"""What a person should be told about the workers: who holds a round up, and who is of no use."""

from swarm.coordinator.core.lending import is_stalled
from swarm.coordinator.core.roster import Member, Roster

_NAMED = 3
_IDLE_ROUNDS = 10
_TURNS = 4  # under a quorum a worker has a part in only some rounds
_REFUSALS = 2
_SLOW_EXCHANGE_S = 0.5


def awaited(late: list[Member], answered: int, now: float) -> str | None:
    late = sorted(late, key=lambda member: member.busy_since)
    names = [f"{each.name} ({_doing(each)}, {now - each.busy_since:.0f} s)" for each in late[:_NAMED]]
    names += [f"{len(late) - _NAMED} more"] * (len(late) > _NAMED)
    return f"{', '.join(names)}; {answered} of {answered + len(late)} in" if late else None


def warnings(roster: Roster, has_quorum: bool) -> tuple[str, ...]:
    members = sorted(roster.connected(), key=lambda member: not member.standing.accused)
    patience = max(_IDLE_ROUNDS, _TURNS * len(members) * has_quorum)
    found = [text for member in members if (text := _warning(member, roster.rounds - member.last_round, patience))]
    return (*found[:_NAMED], *[f"and so for {len(found) - _NAMED} more"] * (len(found) > _NAMED))


def _doing(member: Member) -> str:
    return "overdue" if is_stalled(member) else "working"


def _warning(member: Member, idle_rounds: int, patience: int) -> str | None:
    if member.set_aside:
        return member.accusation
    if member.refused_in_a_row >= _REFUSALS:
        link = f"; its exchanges take {member.usual_exchange_s:.1f} s" * (member.usual_exchange_s >= _SLOW_EXCHANGE_S)
        return f"the last {member.refused_in_a_row} results of {member.name} were refused: {member.refusal}{link}"
    if idle_rounds < patience:
        return None
    if member.state == "pending":
        reason = "it is still catching up"
    else:
        reason = "it has not handed in its work" if member.loans else "it is too slow to get a share"
    return f"{member.name} has contributed nothing for {idle_rounds} rounds: {reason}"
