CREATE TABLE IF NOT EXISTS "tower_once" (
    id BLOB NOT NULL PRIMARY KEY,
    value BLOB NOT NULL,
    -- Milliseconds since 1970, by the database's clock.
    expires_at INTEGER NOT NULL
);
CREATE INDEX IF NOT EXISTS "tower_once_expiry" ON "tower_once" (expires_at);
