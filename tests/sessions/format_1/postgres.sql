CREATE TABLE treadle_format (version INTEGER PRIMARY KEY);
CREATE TABLE treadle_sessions (
    id TEXT PRIMARY KEY, agent TEXT NOT NULL DEFAULT '', owner TEXT, parent TEXT,
    title TEXT NOT NULL DEFAULT '', created_at DOUBLE PRECISION NOT NULL DEFAULT 0,
    updated_at DOUBLE PRECISION NOT NULL DEFAULT 0, seq BIGINT NOT NULL DEFAULT 0,
    waiting BOOLEAN NOT NULL DEFAULT FALSE, minute BIGINT NOT NULL DEFAULT 0);
CREATE INDEX treadle_recent ON treadle_sessions (minute) WHERE parent IS NULL;
CREATE INDEX treadle_owned ON treadle_sessions (owner, minute) WHERE owner IS NOT NULL;
CREATE INDEX treadle_children ON treadle_sessions (parent) WHERE parent IS NOT NULL;
CREATE INDEX treadle_waiting ON treadle_sessions (minute) WHERE waiting;
CREATE TABLE treadle_events (
    session TEXT NOT NULL, seq BIGINT NOT NULL, event TEXT NOT NULL,
    PRIMARY KEY (session, seq));
CREATE TABLE treadle_uses (
    key TEXT NOT NULL, n BIGINT NOT NULL, expires DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (key, n));
CREATE INDEX treadle_expiry ON treadle_uses (expires);
CREATE TABLE treadle_claims (
    session TEXT PRIMARY KEY, epoch BIGINT GENERATED ALWAYS AS IDENTITY,
    token TEXT NOT NULL, expires TIMESTAMPTZ NOT NULL);
CREATE TABLE treadle_secret AS SELECT gen_random_uuid()::text AS secret;
