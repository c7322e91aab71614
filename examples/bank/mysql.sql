-- Binary columns, since the default collations take "a" and "A" for one key.
CREATE TABLE IF NOT EXISTS accounts (
    owner VARBINARY(64) NOT NULL PRIMARY KEY,
    balance BIGINT NOT NULL,
    version BIGINT NOT NULL
);
CREATE TABLE IF NOT EXISTS deposits (
    owner VARBINARY(64) NOT NULL,
    request_id VARBINARY(255) NOT NULL,
    amount BIGINT NOT NULL,
    UNIQUE (owner, request_id)
);
CREATE TABLE IF NOT EXISTS withdrawals (
    owner VARBINARY(64) NOT NULL,
    request_id VARBINARY(255) NOT NULL,
    amount BIGINT NOT NULL,
    UNIQUE (owner, request_id)
);
