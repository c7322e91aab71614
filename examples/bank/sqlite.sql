-- Readers and the one writer do not wait for each other.
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS accounts (
    owner TEXT NOT NULL PRIMARY KEY,
    balance BIGINT NOT NULL,
    version BIGINT NOT NULL
);
CREATE TABLE IF NOT EXISTS deposits (
    owner TEXT NOT NULL,
    request_id TEXT NOT NULL,
    amount BIGINT NOT NULL,
    UNIQUE (owner, request_id)
);
CREATE TABLE IF NOT EXISTS withdrawals (
    owner TEXT NOT NULL,
    request_id TEXT NOT NULL,
    amount BIGINT NOT NULL,
    UNIQUE (owner, request_id)
);
