-- The tables that the manual's examples speak of.
CREATE TABLE customers (id int PRIMARY KEY, code text, name text, email text, city text);
CREATE TABLE products (id int PRIMARY KEY, name text, category text);
CREATE TABLE orders (
    id int PRIMARY KEY, customer_id int REFERENCES customers, product_id int REFERENCES products,
    city text, status text, total numeric(10, 2), ordered_at timestamptz, updated_at timestamptz DEFAULT now()
);
CREATE TABLE order_lines (order_id int REFERENCES orders, product_id int, quantity int, PRIMARY KEY (order_id, product_id));
CREATE TABLE invoices (order_id int PRIMARY KEY, total numeric(10, 2));
CREATE TABLE accounts (id int PRIMARY KEY, balance numeric(12, 2));
CREATE TABLE offers (customer_id int PRIMARY KEY, name text, offer text);
CREATE TABLE sessions (id int PRIMARY KEY);
CREATE TABLE clicks (id int PRIMARY KEY, page text, ts timestamptz, clicked_at timestamptz);
CREATE TABLE cities (city text PRIMARY KEY, country text);
CREATE TABLE city (zip int PRIMARY KEY, name text);
CREATE TABLE package (id int PRIMARY KEY, zip int, weight int, service text);
CREATE TABLE packages (id int PRIMARY KEY, city text, weight int, status text);

INSERT INTO cities VALUES ('Oslo', 'NO'), ('Rome', 'IT');
INSERT INTO city VALUES (1, 'Oslo'), (2, 'Rome');
INSERT INTO customers VALUES (1, 'A', 'Ada', 'ada@example.com', 'Oslo'), (2, 'B', 'Bo', 'bo@example.com', 'Rome');
INSERT INTO products VALUES (1, 'Mocha', 'coffee');
INSERT INTO orders
    SELECT n, n % 2 + 1, 1, (ARRAY['Oslo', 'Rome'])[n % 2 + 1], 'placed', n * 7.5, now() - n * interval '1 hour'
    FROM generate_series(1, 40) n;
INSERT INTO order_lines SELECT id, 1, 2 FROM orders;
INSERT INTO invoices SELECT id, total FROM orders;
INSERT INTO accounts VALUES (1, 100);
INSERT INTO offers VALUES (1, 'Ada', 'Two for one');
INSERT INTO sessions VALUES (1);
INSERT INTO clicks VALUES (1, 'home', now(), now());
INSERT INTO package VALUES (1, 1, 270, 'priority'), (2, 2, 200, 'priority');
INSERT INTO packages SELECT n, 'Chicago', 150, 'delayed' FROM generate_series(1, 25) n;
