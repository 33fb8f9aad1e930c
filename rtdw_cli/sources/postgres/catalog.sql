-- Every table that could be captured, and the types of their columns, as one JSON document.
-- It reads the catalog's own tables where it can, since only those obey a transaction's snapshot.
WITH RECURSIVE
tables AS (
    SELECT c.*, n.nspname
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p') AND c.relpersistence = 'p' AND NOT c.relispartition
        AND n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'
        AND NOT EXISTS (
            SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e'
        )
),
tree (root, oid, attached) AS (
    SELECT oid, oid, '' FROM tables
    UNION ALL
    SELECT root, inhrelid, attached || ' ' || i.xmin::text
    FROM tree JOIN pg_inherits i ON inhparent = tree.oid JOIN pg_class c ON c.oid = inhrelid
    WHERE c.relispartition
),
parts AS (
    SELECT root, json_agg(json_build_object(
        'oid', c.oid::int8,
        'sql_name', quote_ident(n.nspname) || '.' || quote_ident(c.relname),
        'kind', c.relkind,
        'is_logged', c.relpersistence = 'p',
        'file', c.relfilenode::int8,
        'attached', attached,
        'identity', c.relreplident,
        'expressions', (
            SELECT coalesce(json_object_agg(attname, pg_get_expr(adbin, adrelid)), '{}')
            FROM pg_attrdef JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
            WHERE c.relispartition AND adrelid = c.oid AND attgenerated = 's'
        ),
        'key', ARRAY(
            SELECT attname
            FROM pg_index, unnest(indkey::int2[]) WITH ORDINALITY AS k (number, place), pg_attribute
            WHERE indrelid = c.oid AND indimmediate AND indisvalid AND place <= indnkeyatts
                AND CASE c.relreplident WHEN 'i' THEN indisreplident ELSE indisprimary END
                AND attrelid = c.oid AND attnum = number
            ORDER BY place
        )
    ) ORDER BY c.oid <> root, c.oid) AS parts
    FROM tree JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace
    GROUP BY root
),
attributes AS (
    SELECT a.*, a.xmin::text AS version
    FROM pg_attribute a JOIN tables ON tables.oid = attrelid
    WHERE attnum > 0 AND NOT attisdropped
),
used (oid) AS (
    SELECT DISTINCT atttypid FROM attributes
    UNION
    SELECT inner_type
    FROM used JOIN pg_type t USING (oid), unnest(
        ARRAY[typbasetype, typelem] || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid)
    ) AS inner_type
    WHERE inner_type <> 0
)
SELECT json_build_object(
    'money_scale', scale(0::money::numeric),
    'types', (
        SELECT coalesce(json_object_agg(t.oid, json_build_object(
            'name', CASE WHEN typnamespace = 'pg_catalog'::regnamespace THEN typname::text ELSE '' END,
            'base', typbasetype::int8,
            'modifier', typtypmod,
            'element', CASE WHEN typoutput = 'array_out'::regproc AND typdelim = ',' THEN typelem::int8 ELSE 0 END,
            'labels', ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY oid),
            'fields', ARRAY(
                SELECT atttypid::int8 FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 ORDER BY attnum
            )
        )), '{}')
        FROM used JOIN pg_type t USING (oid)
    ),
    'tables', (
        SELECT coalesce(json_agg(json_build_object(
            'schema', nspname,
            'name', relname,
            'parts', parts,
            'owner', relowner::regrole::text,
            'is_owned', pg_has_role(relowner, 'USAGE'),
            'is_readable', coalesce(
                has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(t.oid, 'SELECT'), true
            ),
            'hides_rows', relrowsecurity AND row_security_active(t.oid),
            'membership', (
                SELECT r.oid::int8 FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid
                WHERE prrelid = t.oid AND pubname = %(publication)s
            ),
            'attributes', coalesce(attributes, '[]'),
            'references', coalesce(foreign_keys, '[]')
        ) ORDER BY nspname, relname), '[]')
        FROM tables t
        JOIN parts ON root = t.oid
        LEFT JOIN (
            SELECT attrelid, json_agg(json_build_object(
                'number', attnum,
                'name', attname,
                'type_oid', atttypid::int8,
                'modifier', atttypmod,
                'version', version,
                'sql_type', format_type(atttypid, atttypmod),
                'collation', nullif(attcollation, 0)::regcollation::text,
                'generated', attgenerated,
                'expression', pg_get_expr(adbin, adrelid),
                'inputs', ARRAY(SELECT found[1]::int FROM regexp_matches(adbin::text, ':varattno (\d+)', 'g') found)
            ) ORDER BY attnum) AS attributes
            FROM attributes LEFT JOIN pg_attrdef ON attgenerated <> '' AND (adrelid, adnum) = (attrelid, attnum)
            GROUP BY attrelid
        ) a ON attrelid = t.oid
        LEFT JOIN (
            SELECT conrelid, json_agg(
                json_build_object('numbers', conkey, 'table', confrelid::int8, 'to', confkey) ORDER BY conname
            ) AS foreign_keys
            FROM pg_constraint c WHERE contype = 'f' AND conparentid = 0
                -- A key with a PERIOD, from version 18, matches ranges that overlap and need not be equal.
                AND to_json(c) ->> 'conperiod' IS DISTINCT FROM 'true'
            GROUP BY conrelid
        ) f ON conrelid = t.oid
    )
)::text
