"""The source: books that balance after every transaction, and migrations that leave them so."""

import itertools

ACCOUNTS = 5000

SCHEMA = f"""
CREATE TABLE tally (id int PRIMARY KEY, n bigint NOT NULL);
CREATE TABLE accounts (id int PRIMARY KEY, branch int NOT NULL, balance int NOT NULL, owner text);
CREATE TABLE transfers (id bigint PRIMARY KEY, payer int, payee int, amount int, made_at timestamptz);
CREATE TABLE journal (n bigint, note text);
ALTER TABLE journal REPLICA IDENTITY FULL;
INSERT INTO tally VALUES (1, 1);
INSERT INTO accounts SELECT n, n % 7, 0, md5(n::text) FROM generate_series(1, {ACCOUNTS}) AS n;
INSERT INTO transfers VALUES (1, 1, 2, 0, now());
INSERT INTO journal VALUES (1, 'opened');
"""

# The journal has no key, so that a doubled row shows. Its numbers have no gap, so that a lost one does.
_BOOKED = """
BEGIN;
UPDATE tally SET n = n + 1;
INSERT INTO journal SELECT n, md5(n::text) FROM tally;
{}
COMMIT;
"""
TRANSFER = f"""
\\set payer random(1, {ACCOUNTS})
\\set payee random(1, {ACCOUNTS})
\\set amount random(1, 500)
""" + _BOOKED.format("""
INSERT INTO transfers (id, payer, payee, amount, made_at) SELECT n, :payer, :payee, :amount, now() FROM tally;
UPDATE accounts SET balance = balance - :amount WHERE id = :payer;
UPDATE accounts SET balance = balance + :amount, branch = :amount % 7 WHERE id = :payee;
""")
REFUND = _BOOKED.format("""
WITH gone AS (DELETE FROM transfers WHERE id = (SELECT min(id) FROM transfers WHERE id > 1) RETURNING *),
moves AS (SELECT payer AS id, amount FROM gone UNION ALL SELECT payee, -amount FROM gone)
UPDATE accounts SET balance = balance + net
FROM (SELECT id, sum(amount) AS net FROM moves GROUP BY id) AS nets WHERE nets.id = accounts.id;
""")

_MIGRATIONS = (
    "ALTER TABLE accounts ADD extra_{round} int DEFAULT {round}",
    "ALTER TABLE transfers ADD memo_{round} text",
    "ALTER TABLE accounts ALTER balance TYPE bigint",
    "CREATE TABLE audit_{round} (id int PRIMARY KEY); INSERT INTO audit_{round} VALUES (1)",
    "ALTER TABLE accounts RENAME extra_{round} TO spare_{round}",
    "ALTER TABLE transfers ALTER amount TYPE bigint",
    "ALTER TABLE accounts DROP spare_{round}, ALTER balance TYPE int",
    "VACUUM FULL transfers",
    "ALTER TABLE transfers DROP memo_{round}, ALTER amount TYPE int",
    "DROP TABLE audit_{round}",
)


def migrations():
    return (each.format(round=round_) for round_ in itertools.count(1) for each in _MIGRATIONS)
