-- The shop of docs/tutorial.md, for PostgreSQL.
CREATE TABLE customers (id integer PRIMARY KEY, email text NOT NULL, city text NOT NULL);
CREATE TABLE orders (
    id integer PRIMARY KEY,
    customer_id integer NOT NULL REFERENCES customers,
    status text NOT NULL,
    total numeric(10, 2) NOT NULL,
    ordered_at timestamptz NOT NULL
);

INSERT INTO customers VALUES
    (1, 'one@example.com', 'Oslo'), (2, 'two@example.com', 'Lisbon'), (3, 'three@example.com', 'Oslo');
INSERT INTO orders VALUES
    (1, 1, 'paid', 120.00, '2026-12-01 09:15Z'),
    (2, 2, 'paid', 35.50, '2026-12-01 13:40Z'),
    (3, 3, 'paid', 64.90, '2026-12-02 08:05Z'),
    (4, 2, 'placed', 210.00, '2026-12-02 16:30Z');
