"""The ranks that the leader grants to launchers."""

from hypothesis import given
from hypothesis import strategies as st

from syncline.nodes.broker.leader.claims import Claims
from syncline.protocol.claim import Claim

GROUPS = st.dictionaries(st.sampled_from("ab"), st.integers(0, 3))


@given(st.lists(st.tuples(st.integers(0, 3), GROUPS)), st.sets(st.integers(0, 5)))
def test_no_rank_or_local_rank_is_granted_twice_however_groups_come_and_go(events, connected):
    claims = Claims()
    for client, machines in events:
        if not claims.by_client.pop(client, None):
            claims.grant(client, Claim("id", sum(machines.values()), machines), connected)
        taken = list(connected)
        for claim in claims.by_client.values():
            taken += range(claim.first_rank, claim.first_rank + claim.workers)
            for machine, first in claim.first_local_ranks.items():
                taken += [(machine, first + index) for index in range(claim.machines[machine])]
        assert len(set(taken)) == len(taken)


def test_a_group_takes_the_local_ranks_that_another_has_left_and_the_id_of_the_run_that_it_joins():
    claims = Claims()
    for client in range(2):
        claims.grant(client, Claim(f"id {client}", 2, {"a": 2}), [])
    del claims.by_client[0]
    claims.grant(2, Claim("id 2", 2, {"a": 2}), [])
    assert claims.by_client[2] == Claim("id 0", 2, {"a": 2}, 4, {"a": 0})


def test_only_a_group_that_finds_nobody_starts_a_new_run():
    for connected, run in (([], "new"), ([0], "")):
        claims = Claims()
        claims.grant(0, Claim("new", 1, {}), connected)
        assert claims.by_client[0].run == run
