from tests import postgres_server
from tests.soak.running import Knobs, soak
from tests.toolkit import require


def test_the_whole_chain_comes_through_kills_a_restart_and_migrations(rtdw):
    require(postgres_server.programs(), "PostgreSQL")
    kills = soak(rtdw, Knobs(kills=12, rate=20, lifetime=1.0, restart_every=7, migrate_every=3))
    assert kills.total() == 12
