CREATE TABLE IF NOT EXISTS `tower_once` (
    id BINARY(32) NOT NULL PRIMARY KEY,
    value LONGBLOB NOT NULL,
    -- Milliseconds since 1970, by the database's clock.
    expires_at BIGINT NOT NULL,
    INDEX expiry (expires_at)
) ENGINE = InnoDB;
