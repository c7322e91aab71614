//! Reaching a store, `check`, and what the command must never create or print.

use sqlx::{Connection, Executor, MySqlConnection, PgConnection};
use testbed::{Authority, MariaDb, Postgres, Redis, TlsRedis, free_port};
use tower_once::store::SqliteStore;
use tower_once::{OnceLayer, Scope};

use crate::site::{Ran, Site, command, doubt, payment, submit};

fn run(url: &str, line: &str) -> Ran {
    Ran::of(command(line).env("TOWER_ONCE_STORE", url))
}

#[tokio::test]
async fn it_creates_no_file_and_no_table() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("once.db");
    let url = format!("sqlite://{}?mode=rwc", file.display());
    for line in ["doubts", "check"] {
        run(&url, line).fails(1, "unable to open database file");
    }
    assert!(!file.exists());

    let pool = sqlx::SqlitePool::connect(&url).await.unwrap();
    run(&url, "check")
        .fails(6, "1 problem")
        .mentions(&["PROBLEM SQLite has no table `tower_once`"]);
    run(&url, "doubts").fails(1, "no table `tower_once`");
    let tables = sqlx::query_scalar("SELECT count(*) FROM sqlite_master").fetch_one(&pool).await;
    assert_eq!(tables.ok(), Some(0_i64));

    let store = SqliteStore::new(pool).with_table("submits").unwrap();
    store.migrate().await.unwrap();
    let once = OnceLayer::builder(store, Scope::shared());
    let once = once.store_timeout(std::time::Duration::from_secs(20)).build().unwrap();
    submit(&once, payment("k"), (http::StatusCode::BAD_GATEWAY, "")).await;
    run(&url, "doubts --table submits").says(&["1 doubt "]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_redis_that_can_evict_is_read_but_fails_the_check() {
    let server = Redis::start().await;
    let site = Site::at(&[server.url()], &[]).await;
    let id = doubt(&site.layer().build().unwrap(), "k").await;
    server.run(&["CONFIG", "SET", "maxmemory", "100mb"]).await;
    server.run(&["CONFIG", "SET", "maxmemory-policy", "allkeys-lru"]).await;
    let keys = server.run(&["DBSIZE"]).await;
    site.run("doubts").says(&[&id]);
    site.run("check").fails(6, "not safe").mentions(&["set maxmemory-policy to noeviction"]);
    site.run(&format!("resolve {id} --done --status 204 --yes")).says(&["Resolved."]);
    assert_eq!(server.run(&["DBSIZE"]).await, keys);
}

#[tokio::test]
async fn check_names_a_missing_permission_of_redis() {
    let server = Redis::start().await;
    server.run(&["ACL", "SETUSER", "once", "on", ">hunter2", "~once:*", "+@all", "-scan"]).await;
    let url = server.url().replace("//", "//once:hunter2@");
    run(&url, "check").fails(6, "1 problem").mentions(&["scan"]).hides("hunter2");
    run(&url.replace("hunter2", "hunter3"), "doubts").fails(1, "Redis").hides("hunter3");
}

#[tokio::test]
async fn a_quorum_can_be_checked() {
    let servers = [Redis::start().await, Redis::start().await, Redis::start().await];
    let urls = servers.each_ref().map(Redis::url).join(" ");
    run(&urls, "check --quorum").says(&["grants a lock", "is safe to use"]);
    run(&urls, "doubts --quorum").fails(2, "holds only locks");
    run(&urls, "doubts").fails(2, "exactly one of --cluster");
}

#[tokio::test]
async fn it_speaks_tls_to_redis() {
    let (authority, site) = (Authority::generate(), Site::sqlite().await);
    let server = TlsRedis::start(&authority, "127.0.0.1", &[]).await;
    let (certificate, key) = authority.issue("operator");
    let [ca, certificate, key] = [("ca", authority.pem()), ("cert", certificate), ("key", key)]
        .map(|(name, pem)| format!("--tls-{name} {}", site.file(name, pem)));
    run(&server.url, &format!("doubts {ca} {certificate} {key}")).says(&["no doubts"]);
    let stranger = site.file("stranger", Authority::generate().pem());
    run(&server.url, &format!("doubts --tls-ca {stranger} {certificate} {key}"))
        .fails(1, "certificate");
}

#[tokio::test]
async fn check_names_what_is_wrong_with_postgres() {
    let server = Postgres::start_with_accounts().await;
    let url = server.url();
    run(&url, "check").fails(6, "1 problem").mentions(&["no table"]);
    run(&url, "doubts").fails(1, "no table");
    Site::at(std::slice::from_ref(&url), &[]).await.run("check").says(&["is safe to use"]);
    // Without TLS in the command, the error would be about that and not about the server.
    run(&format!("{url}?sslmode=require"), "check").fails(1, "server does not support TLS");

    let setup = "CREATE USER clerk PASSWORD 'hunter2'; GRANT SELECT, INSERT, DELETE ON tower_once \
                 TO clerk; ALTER USER clerk SET synchronous_commit = off";
    PgConnection::connect(&url).await.unwrap().execute(setup).await.unwrap();
    let url = url.replace("//postgres@", "//clerk:hunter2@");
    let fixes = ["lacks the privilege UPDATE", "set synchronous_commit to on"];
    run(&url, "check").fails(6, "2 problems").mentions(&fixes).hides("hunter2");
    run(&url.replace("hunter2", "hunter3"), "check").fails(1, "password").hides("hunter3");
}

#[tokio::test]
async fn check_names_what_is_wrong_with_mariadb() {
    let server = MariaDb::start().await;
    let site = Site::at(&[server.url()], &[]).await;
    let mut connection = MySqlConnection::connect(&server.url()).await.unwrap();
    connection.execute("SET GLOBAL innodb_flush_log_at_trx_commit = 2").await.unwrap();
    site.run("check").fails(6, "1 problem").mentions(&["innodb_flush_log_at_trx_commit is 2"]);
}

#[test]
fn no_mistake_prints_the_url() {
    let place = format!("once:hunter2@127.0.0.1:{}", free_port());
    for (line, status) in [
        (format!("--store redis://{place} doubts"), 1),
        (format!("--store postgres://{place}/db doubts"), 1),
        (format!("--store mysql://{place}/db doubts"), 1),
        (format!("--store postgres://{place}/db?sslmode=hunter2 doubts"), 2),
        (format!("--store redis://{place}/hunter2 doubts"), 1),
        (format!("--store http://{place} doubts"), 2),
        (format!("--store {place} doubts"), 2),
        (format!("redis://{place} doubts"), 2),
        (format!("show redis://{place}"), 2),
        (format!("doubts --stor=redis://{place}"), 2),
        (format!("doubts --cluster=redis://{place}"), 2),
        ("doubts".to_owned(), 2),
    ] {
        let ran = Ran::of(&mut command(&line)).fails(status, "").hides("hunter2");
        assert_eq!(ran.stderr.lines().count(), 1, "{ran:#?}");
    }
    let mut help = command("--help");
    for variable in ["STORE", "SENTINEL", "KEYS"] {
        help.env(format!("TOWER_ONCE_{variable}"), format!("redis://{place}"));
    }
    Ran::of(&mut help).says(&["TOWER_ONCE_STORE", "Exit status"]).hides("hunter2");
}
