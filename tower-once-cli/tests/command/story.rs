//! A payment is killed after its charge. The operator finds it by user and key and settles the
//! step, and the retry then finishes with one charge. This runs on every store.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, future};

use axum::{Router, routing::post};
use serde_json::json;
use testbed::{Cluster, MariaDb, Postgres, Process, Redis, Sentinel, eventually};
use tower_once::{StepError, Steps};

use crate::site::{Site, payment, send};

/// Makes a copy of this test program play the service that is killed.
const VICTIM: &str = "TOWER_ONCE_TEST_VICTIM";
const FIND: &str = "show --user 42 --method POST --path /payments --key order-7";

fn record(ledger: &Path, line: &str) -> io::Result<()> {
    let mut file = OpenOptions::new().create(true).append(true).open(ledger)?;
    file.write_all(format!("{line}\n").as_bytes())
}

fn shop(site: &Site, ledger: PathBuf, hangs_after_charge: bool) -> Router {
    let pay = move |steps: Steps| async move {
        let order = steps.step("reserve").run(async |_| io::Result::Ok(7001)).await?;
        let charge = async |id| {
            record(&ledger, &format!("charge {id}"))?;
            if hangs_after_charge {
                future::pending::<()>().await;
            }
            io::Result::Ok("a second charge".to_owned())
        };
        let charge = steps.step("charge").run(charge).await?;
        steps.step("receipt").run(async |_| record(&ledger, &format!("receipt {charge}"))).await?;
        Ok::<_, StepError>(format!("order {order} paid by {charge}"))
    };
    let once = site.layer().resumable().lease(Duration::from_secs(4)).build().unwrap();
    Router::new().route("/payments", post(pay).route_layer(once))
}

/// Never returns in the copy that is to be killed.
async fn play_the_victim_if_asked() {
    let Ok(orders) = env::var(VICTIM) else { return };
    let (urls, flags, ledger): (Vec<String>, Vec<&str>, _) = serde_json::from_str(&orders).unwrap();
    let site = Site::at(&urls, &flags).await;
    let response = send(shop(&site, ledger, true), payment("order-7")).await;
    panic!("the payment should have been killed, but gave {response:?}");
}

async fn kill_find_settle_retry(test: &str, urls: &[String], flags: &[&str]) {
    let site = Site::at(urls, flags).await;
    let ledger = site.path("ledger");
    let entries = || fs::read_to_string(&ledger).unwrap_or_default();
    site.run("doubts").says(&["no doubts in namespace \"once\""]);

    let mut victim = Command::new(env::current_exe().unwrap());
    victim.args(["--exact", test]).env(VICTIM, json!([urls, flags, ledger]).to_string());
    let mut victim = Process::start(victim.stdout(Stdio::null()));
    let charge = eventually("the card is charged", async || {
        entries().strip_prefix("charge ")?.strip_suffix('\n').map(str::to_owned)
    })
    .await;
    victim.kill();

    let shown = eventually("the lease has lapsed", async || {
        let shown = site.run(FIND).says(&[]);
        (shown.field("State") != "running").then_some(shown)
    })
    .await;
    let step = format!("charge open {charge}");
    shown.says(&["in doubt", "crashed", "reserve finished", &step]).hides("7001");
    site.run("doubts").says(&["lease lapsed POST /payments order-7 - charge", "1 doubt "]);

    let app = shop(&site, ledger.clone(), false);
    assert!(send(app.clone(), payment("order-7")).await.body().contains("in-doubt"));

    let shown = site.run_with(FIND, &["--reveal"]).says(&["value: 7001"]);
    let (id, revision) = (shown.field("Record"), shown.field("Revision"));
    let settle = format!("resolve {id} --revision {revision}");
    shown.says(&[&format!("{id} \\ --revision {revision} --step-done charge JSON")]);
    let settled = site.run(&format!("{settle} --step-done charge \"ch_81\" --yes"));
    let audit = settled.says(&["TOOK EFFECT", "stays in `doubts`"]).json_lines();
    assert_eq!((audit.len(), &audit[0]["step"]), (1, &json!("charge")));

    let response = send(app, payment("order-7")).await;
    assert_eq!(response.body(), "order 7001 paid by ch_81");
    assert_eq!(entries(), format!("charge {charge}\nreceipt ch_81\n"));
    site.run(FIND).says(&["State done", "200 OK"]).hides("ch_81");
    site.run("doubts").says(&["no doubts"]);
    site.run(&format!("erase {id} --yes")).says(&["Erased."]);
    site.run("check").says(&["ok A new record can be written", "is safe to use"]);
}

macro_rules! on {
    ($($name:ident: $server:ident = $start:expr => $urls:expr, $flags:expr;)+) => {$(
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn $name() {
            play_the_victim_if_asked().await;
            let $server = $start;
            kill_find_settle_retry(concat!("story::", stringify!($name)), &$urls, &$flags).await;
        }
    )+};
}

on! {
    on_redis: server = Redis::start().await => [server.url()], [];
    on_a_cluster: nodes = Cluster::start().await => nodes.urls(), ["--cluster"];
    on_sentinel: group = Sentinel::start().await => group.urls(), ["--sentinel", Sentinel::NAME];
    on_postgres: server = Postgres::start().await => [server.url()], [];
    on_mariadb: server = MariaDb::start().await => [server.url()], [];
    on_sqlite: folder = tempfile::tempdir().unwrap() =>
        [format!("sqlite://{}/once.db?mode=rwc", folder.path().display())], [];
}
