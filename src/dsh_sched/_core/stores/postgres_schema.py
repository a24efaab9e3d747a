"""What a PostgreSQL store has besides the tables of `migration`: the tables of format 1, and its functions.

An append and an exchange of locks decide as they go. They are functions, so that they take one round trip, a client
that freezes holds no lock, and their plans are kept although nothing is prepared. A change to one is a new format.
"""

from .locks import HELD, PAUSED_LEASES, QUIET_SECONDS
from .migration import MESSAGE_FOR_FORMAT_1

FORMAT_1 = """
    CREATE TABLE dsh_sched_format (version integer NOT NULL);
    INSERT INTO dsh_sched_format VALUES (1);
    CREATE TABLE dsh_sched_runs (
        id bigint GENERATED ALWAYS AS IDENTITY,
        key bytea PRIMARY KEY,
        scope_key bytea NOT NULL,
        token bigint,
        holder bigint,
        renewed timestamptz,
        expires timestamptz,
        length bigint NOT NULL DEFAULT 0,
        checksum bigint NOT NULL DEFAULT 0,
        scope bytea NOT NULL,
        name bytea NOT NULL,
        summary bytea NOT NULL DEFAULT decode('00000000', 'hex')
    );
    CREATE INDEX dsh_sched_runs_by_scope ON dsh_sched_runs (scope_key, id);
    CREATE TABLE dsh_sched_entries (
        key bytea NOT NULL,
        seq bigint NOT NULL,
        checksum bigint NOT NULL,
        data bytea NOT NULL,
        PRIMARY KEY (key, seq)
    )"""

LOCK_TIMEOUT = "'5s'"
SYNCHRONOUS = "replace(current_setting('synchronous_commit'), 'off', 'on')"

_PLPGSQL = "LANGUAGE plpgsql"
# The two functions that a client calls have their settings with them, which costs less than a statement that sets them.
_WITH_SETTINGS = f"""
    LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off
    SET enable_bitmapscan = off SET lock_timeout = {LOCK_TIMEOUT}"""

# A holder's sign of life is an advisory lock on its id, which the server frees when the connection ends. A row of
# dsh_sched_signs says that the holder has taken that lock since the server last lost all of its locks. A restart
# changes the start time, and crash recovery, which does not, empties an unlogged table. So does a standby's promotion.
_SIGNS = [
    "CREATE UNLOGGED TABLE dsh_sched_signs (holder bigint PRIMARY KEY, started timestamptz NOT NULL)",
    f"""CREATE FUNCTION dsh_sched_holders(alive boolean) RETURNS bigint[] {_PLPGSQL} AS $$ BEGIN
        RETURN ARRAY(
            SELECT holder FROM dsh_sched_signs WHERE started = pg_postmaster_start_time() AND alive = (holder IN (
                SELECT (classid::bigint << 32) | objid::bigint FROM pg_locks
                WHERE locktype = 'advisory' AND objsubid = 1)));
    END $$""",
]

# Each append is a JSON list, as `PostgresDatabase.append` makes it. Its bytes are a start and a length in the blob.
_APPEND = [
    """CREATE FUNCTION dsh_sched_part(blob bytea, part jsonb) RETURNS bytea LANGUAGE sql IMMUTABLE
    AS 'SELECT substr(blob, (part ->> 0)::integer + 1, (part ->> 1)::integer)'""",
    f"""CREATE FUNCTION dsh_sched_append(appends jsonb, blob bytea, lease double precision)
    RETURNS SETOF bigint {_WITH_SETTINGS} AS $$
    DECLARE
        one jsonb;
        part jsonb;
        its_key bytea;
        sync text := set_config('synchronous_commit', {SYNCHRONOUS}, true);
    BEGIN
        FOR number IN 0 .. jsonb_array_length(appends) - 1 LOOP
            one := appends -> number;
            its_key := dsh_sched_part(blob, one -> 'key');
            UPDATE dsh_sched_records SET
                length = (one -> 'length')::bigint,
                checksum = (one -> 'checksum')::bigint,
                summary = coalesce(dsh_sched_part(blob, one -> 'summary'), summary),
                state = coalesce(one ->> 'state', state),
                updated = (one -> 'updated')::double precision,
                expires = clock_timestamp() + make_interval(secs => lease)
            WHERE key = its_key AND token = (one -> 'token')::bigint AND length = (one -> 'old_length')::bigint;
            CONTINUE WHEN NOT FOUND;
            INSERT INTO dsh_sched_entries
            SELECT its_key, (entry -> 0)::bigint, (entry -> 1)::bigint, dsh_sched_part(blob, entry -> 2)
            FROM jsonb_array_elements(one -> 'entries') AS entry;
            IF one -> 'opened' <> '[]' THEN
                INSERT INTO dsh_sched_items AS old (key, place, id_key, id, shown, asked_at, expires_at, due, listed)
                SELECT its_key, dsh_sched_part(blob, one -> 'place'), dsh_sched_part(blob, item -> 0),
                    dsh_sched_part(blob, item -> 1), dsh_sched_part(blob, item -> 2), (item ->> 3)::double precision,
                    (item ->> 4)::double precision, (item ->> 4)::double precision, (item -> 5)::smallint
                FROM jsonb_array_elements(one -> 'opened') AS item
                ON CONFLICT (id_key, key) DO UPDATE SET
                    is_open = 1, shown = excluded.shown, asked_at = excluded.asked_at, expires_at = excluded.expires_at,
                    listed = CASE WHEN old.answered_at IS NULL THEN excluded.listed ELSE 0 END,
                    due = coalesce(old.answered_at - 1e10, excluded.due);
            END IF;
            IF one ->> 'state' IN ('finished', 'aborted') THEN
                UPDATE dsh_sched_items SET is_open = 0, listed = 0, due = NULL, shown = ''
                WHERE key = its_key AND is_open = 1;
            ELSIF one -> 'settled' <> '[]' THEN
                -- The call of substr keeps the planner from walking all of the record's items for each one.
                FOR part IN SELECT jsonb_array_elements(one -> 'settled') LOOP
                    UPDATE dsh_sched_items SET is_open = 0, listed = 0, due = NULL, shown = ''
                    WHERE id_key = dsh_sched_part(blob, part) AND substr(key, 1) = its_key AND is_open = 1;
                END LOOP;
            END IF;
            RETURN NEXT (one -> 'token')::bigint;
        END LOOP;
    END $$""",
]

# These follow `locks`. A ticket and a way are JSON lists of their fields. Grants are made one transaction at a time,
# under an advisory lock, which a ticket that only goes on waiting does not take. An owner's marks are changed only by
# a transaction that has locked the owner's row.
_LOCKS = [
    """CREATE FUNCTION dsh_sched_numbers(list jsonb) RETURNS bigint[] LANGUAGE sql IMMUTABLE
    AS $$ SELECT translate(list::text, '[]', '{}')::bigint[] $$""",
    f"""CREATE FUNCTION dsh_sched_try(asked jsonb, OUT need integer, OUT keys bigint[], OUT lingers double precision[])
    {_PLPGSQL} AS $$
    DECLARE
        ways jsonb;
        way jsonb;
        its_keys bigint[];
        all_keys bigint[];
        clashes bigint[];
        ignores bigint[];
        below bigint;
        room integer;
        at double precision := date_part('epoch', clock_timestamp());
    BEGIN
        keys := '{{}}';
        lingers := '{{}}';
        <<needs>>
        FOR number IN 0 .. jsonb_array_length(asked -> 2) - 1 LOOP
            ways := asked -> 2 -> number;
            all_keys := '{{}}';
            FOR choice IN 0 .. jsonb_array_length(ways) - 1 LOOP
                way := ways -> choice;
                its_keys := dsh_sched_numbers(way -> 0);
                clashes := dsh_sched_numbers(way -> 1);
                room := way -> 2;
                ignores := dsh_sched_numbers(way -> 3);
                below := CASE WHEN (way -> 4)::boolean THEN (asked -> 1)::bigint ELSE {HELD + 1} END;
                PERFORM FROM dsh_sched_marks
                WHERE key = ANY(clashes) AND rank < below AND ticket <> ALL(ignores) AND (until IS NULL OR until > at)
                OFFSET room - 1 LIMIT 1;
                IF NOT FOUND THEN
                    keys := keys || its_keys;
                    lingers := lingers || array_fill((way -> 5)::double precision, ARRAY[cardinality(its_keys)]);
                    CONTINUE needs;
                END IF;
                all_keys := all_keys || its_keys;
            END LOOP;
            need := number;
            keys := keys || all_keys;
            RETURN;
        END LOOP;
    END $$""",
    f"""CREATE FUNCTION dsh_sched_remove(whose bigint, first bigint, last bigint, lowest_rank bigint)
    RETURNS void {_PLPGSQL} AS $$
    DECLARE
        gone record;
    BEGIN
        FOR gone IN
            DELETE FROM dsh_sched_marks WHERE owner = whose AND ticket BETWEEN first AND last AND rank >= lowest_rank
            RETURNING key, ticket, linger
        LOOP
            CONTINUE WHEN gone.linger = 0;
            INSERT INTO dsh_sched_marks (key, rank, ticket, linger, until)
            VALUES (gone.key, {HELD}, gone.ticket, gone.linger, date_part('epoch', clock_timestamp()) + gone.linger);
        END LOOP;
    END $$""",
    f"""CREATE FUNCTION dsh_sched_sweep(at double precision) RETURNS boolean {_PLPGSQL} AS $$
    DECLARE
        silent record;
        kept_for double precision;
    BEGIN
        FOR silent IN
            SELECT * FROM dsh_sched_owners WHERE renewed + least(lease, {QUIET_SECONDS}) < at FOR UPDATE SKIP LOCKED
        LOOP
            kept_for := CASE
                WHEN silent.holder = ANY(dsh_sched_holders(true)) THEN {PAUSED_LEASES} * silent.lease
                WHEN silent.holder = ANY(dsh_sched_holders(false)) THEN 0
                ELSE silent.lease END;
            PERFORM dsh_sched_remove(
                silent.owner, 0, {2**63 - 1}, CASE WHEN at < silent.renewed + kept_for THEN {HELD + 1} ELSE {HELD} END);
            DELETE FROM dsh_sched_owners
            WHERE owner = silent.owner AND NOT EXISTS (SELECT FROM dsh_sched_marks WHERE owner = silent.owner);
        END LOOP;
        RETURN true;
    END $$""",
    f"""CREATE FUNCTION dsh_sched_exchange(
        whose bigint, its_holder bigint, its_turn bigint, its_lease double precision, asking jsonb, leaving jsonb,
        OUT its_term bigint, OUT needs integer[]
    ) {_WITH_SETTINGS} AS $$
    DECLARE
        at double precision := date_part('epoch', clock_timestamp());
        asked jsonb;
        its_id bigint;
        old record;
        new record;
        may_grant boolean := false;
        has_granted boolean := false;
        has_swept boolean := false;
        sync text;
    BEGIN
        needs := '{{}}';
        INSERT INTO dsh_sched_owners AS known VALUES (whose, its_holder, txid_current(), its_turn, its_lease, at)
        ON CONFLICT (owner) DO UPDATE SET turn = its_turn, renewed = at WHERE known.turn <= its_turn
        RETURNING term INTO its_term;
        IF NOT FOUND THEN
            RETURN;  -- The owner gave up waiting for this exchange, and has made a later one.
        END IF;
        IF leaving = 'null' THEN
            PERFORM dsh_sched_remove(whose, 0, {2**63 - 1}, {HELD});
        ELSE
            FOREACH its_id IN ARRAY dsh_sched_numbers(leaving) LOOP
                PERFORM dsh_sched_remove(whose, its_id, its_id, {HELD});
            END LOOP;
        END IF;
        IF its_term = txid_current() THEN  -- Each new owner clears away the old ones.
            has_swept := dsh_sched_sweep(at);
        END IF;
        FOR number IN 0 .. jsonb_array_length(asking) - 1 LOOP
            asked := asking -> number;
            its_id := asked -> 0;
            SELECT min(rank) AS rank, array_agg(key) AS keys, max(waiting) AS waiting INTO old
            FROM dsh_sched_marks WHERE owner = whose AND ticket = its_id;
            IF old.rank = {HELD} THEN
                needs := needs || NULL::integer;
                has_granted := true;  -- The commit that granted it may not have reached a standby.
                CONTINUE;
            END IF;
            IF old.rank IS NOT NULL AND NOT has_swept THEN
                has_swept := dsh_sched_sweep(at);
            END IF;
            LOOP
                IF may_grant OR old.rank IS NOT NULL THEN
                    new := dsh_sched_try(asked);
                    EXIT WHEN may_grant OR new.need IS NOT NULL;
                END IF;
                PERFORM pg_advisory_xact_lock({int.from_bytes(b"dshL")}, 'dsh_sched_marks'::regclass::oid::integer);
                may_grant := true;
            END LOOP;
            needs := needs || new.need;
            CONTINUE WHEN new.need IS NOT NULL AND old.keys @> new.keys AND old.keys <@ new.keys
                AND old.waiting = asked::text;
            IF old.rank IS NOT NULL THEN
                DELETE FROM dsh_sched_marks WHERE owner = whose AND ticket = its_id;
            END IF;
            IF new.need IS NULL THEN
                INSERT INTO dsh_sched_marks (key, rank, ticket, owner, linger)
                SELECT unnest(new.keys), {HELD}, its_id, whose, unnest(new.lingers);
                has_granted := true;
                IF 0 < ANY(new.lingers) THEN
                    DELETE FROM dsh_sched_marks WHERE owner IS NULL AND until <= at;
                END IF;
            ELSE
                INSERT INTO dsh_sched_marks (key, rank, ticket, owner, linger, waiting)
                SELECT key, (asked -> 1)::bigint, its_id, whose, 0, CASE WHEN place = 1 THEN asked::text END
                FROM unnest(new.keys) WITH ORDINALITY AS mark (key, place);
            END IF;
        END LOOP;
        sync := set_config('synchronous_commit', CASE WHEN has_granted THEN {SYNCHRONOUS} ELSE 'off' END, true);
    END $$""",
]

# The function is immutable, so that it is called as a statement on the view is planned, even if no row would match.
_REFUSE_FORMAT_1 = [
    f"""CREATE FUNCTION dsh_sched_refuse() RETURNS boolean LANGUAGE plpgsql IMMUTABLE
    AS $$ BEGIN RAISE '{MESSAGE_FOR_FORMAT_1}'; END $$""",
    "CREATE VIEW dsh_sched_runs AS SELECT * FROM dsh_sched_records WHERE dsh_sched_refuse() WITH CHECK OPTION",
]

FORMAT_2 = [
    "CREATE INDEX dsh_sched_records_by_id ON dsh_sched_records (id)",
    *_SIGNS,
    *_APPEND,
    *_LOCKS,
    *_REFUSE_FORMAT_1,
    "UPDATE dsh_sched_format SET version = 2",
]
