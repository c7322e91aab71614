CREATE TABLE IF NOT EXISTS "tower_once" (
    id BYTEA PRIMARY KEY,
    value BYTEA NOT NULL,
    -- Milliseconds since 1970, by the database's clock.
    expires_at BIGINT NOT NULL
);
CREATE INDEX IF NOT EXISTS "tower_once_expiry" ON "tower_once" (expires_at);
