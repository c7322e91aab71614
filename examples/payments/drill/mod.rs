//! Kills the shop at every stage of a payment, and counts what is left at the provider and in the
//! database. Each case has its own customer and its own servers.

mod cases;
mod client;
mod stage;

use std::pin::pin;
use std::time::Duration;

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tokio::time::{sleep, timeout};
use tower_once::BoxError;

pub use self::cases::Case;
use self::client::Client;
pub use self::stage::{before_the_reply, stage};
use crate::on_database;
use crate::process::Process;
use crate::provider::Provider;
use crate::provider::server::{CARD_LIMIT, Entry};
use crate::settings::Stores;

const CASES_AT_ONCE: usize = 6;
const PATIENCE: Duration = Duration::from_mins(2);
const COLUMNS: [&str; 6] = ["charges", "refunds", "orders", "released", "bookings", "receipts"];

pub struct RowCounts {
    pub orders: i64,
    pub released: i64,
    pub bookings: i64,
}

pub struct Report {
    pub case: Case,
    pub status: u16,
    /// In the order of the table's columns.
    pub counts: [i64; 6],
}

pub async fn print() -> Result<(), BoxError> {
    let directory = tempfile::tempdir()?;
    let drill = Drill::new(Stores::from_env(&directory.path().join("payments.db"))).await?;
    println!(
        "{:<60} answer {}",
        "what goes wrong",
        COLUMNS.map(|name| format!("{name:>8}")).join(" ")
    );
    let (mut reports, mut wrong) = (pin!(drill.reports()), 0);
    while let Some(Report { case, status, counts }) = reports.try_next().await? {
        let is_right = (status, counts) == case.expected();
        let counts = counts.map(|count| format!("{count:>8}")).join(" ");
        println!("{case:<60} {status:>6} {counts}{}", if is_right { "" } else { "  WRONG" });
        wrong += usize::from(!is_right);
    }
    if wrong > 0 {
        return Err(format!("{wrong} payments did not end as they should").into());
    }
    println!("\nNo effect happened twice, and no payment is half done.");
    Ok(())
}

pub struct Drill {
    stores: Stores,
    pub provider: Provider,
    process: Process,
}

impl Drill {
    pub async fn new(stores: Stores) -> Result<Self, BoxError> {
        let process = Process::start("provider", &[]).await?;
        let drill = Self { stores, provider: Provider::new(&process.url, PATIENCE)?, process };
        drill.rows(0).await?;
        Ok(drill)
    }

    pub fn reports(&self) -> impl Stream<Item = Result<Report, BoxError>> {
        let run = move |case| async move {
            let report =
                timeout(PATIENCE, self.run(case)).await.unwrap_or_else(|late| Err(late.into()));
            report.map_err(|error| format!("{case}: {error}").into())
        };
        stream::iter(cases::all()).map(run).buffered(CASES_AT_ONCE)
    }

    async fn run(&self, case: Case) -> Result<Report, BoxError> {
        let (customer, client) = loop {
            if let Some(crashed) = self.crash(case).await? {
                break crashed;
            }
        };
        let shop = self.shop(case, customer, &client.token, "").await?;
        if case.client_leaves {
            while !self.has_ended(customer).await? {
                sleep(Duration::from_millis(250)).await;
            }
        }
        // A client that had left comes back to what the reconciler made of its payment.
        let status = client.pay(&shop.url).await.as_u16();
        Ok(Report { case, status, counts: self.counts(customer).await? })
    }

    /// Begins a new customer's payment, and kills its servers. Gives `None` if the payment got
    /// past its stage, as when a call timed out on a slow machine and a check found its effect.
    async fn crash(&self, case: Case) -> Result<Option<(i64, Client)>, BoxError> {
        let customer = rand::random_range(1..i64::MAX);
        let client = Client::new(if case.is_over_the_limit { CARD_LIMIT + 1 } else { 500 })?;
        if let Some(fault) = case.fault {
            self.provider.fail_next_charge(customer, fault).await?;
        }
        for (kills_so_far, stage) in case.kills.iter().enumerate() {
            let mut shop = self.shop(case, customer, &client.token, stage).await?;
            let url = shop.url.clone();
            tokio::select! {
                halted = shop.wait_for("halted ") => halted?,
                _ = client.pay(&url), if kills_so_far == 0 => return Ok(None),
                () = sleep(PATIENCE / 4) => return Ok(None),
            };
            shop.kill().await?;
        }
        Ok(Some((customer, client)))
    }

    pub async fn shop(
        &self,
        case: Case,
        customer: i64,
        token: &str,
        halt_at: &str,
    ) -> Result<Process, BoxError> {
        let mut variables = vec![
            ("DATABASE_URL", self.stores.database_url.clone()),
            ("PROVIDER_URL", self.process.url.clone()),
            ("PORT", "0".into()),
            ("CUSTOMER", customer.to_string()),
            ("API_TOKEN", token.into()),
            // Keeps each case's sweep away from the others' payments.
            ("NAMESPACE", format!("drill-{customer}")),
            ("LEASE_MS", "2000".into()),
            ("GRACE_MS", "3000".into()),
            ("SWEEP_MS", if case.client_leaves { "500" } else { "60000" }.into()),
            ("FINISH_WITHIN_MS", if case.is_late { "0" } else { "3600000" }.into()),
            ("HALT_AT", halt_at.into()),
        ];
        variables.extend(self.stores.redis_url.clone().map(|url| ("REDIS_URL", url)));
        Process::start("serve", &variables).await
    }

    async fn has_ended(&self, customer: i64) -> Result<bool, BoxError> {
        let [_, _, orders, released, _, receipts] = self.counts(customer).await?;
        Ok(orders == 0 || released > 0 || receipts > 0)
    }

    pub async fn counts(&self, customer: i64) -> Result<[i64; 6], BoxError> {
        let RowCounts { orders, released, bookings } = self.rows(customer).await?;
        let ledger = self.provider.ledger().await?;
        let [charges, refunds, receipts] =
            [ledger.charges, ledger.refunds, ledger.receipts].map(|list| {
                list.iter().map(|entry: &Entry| i64::from(entry.customer == customer)).sum()
            });
        Ok([charges, refunds, orders, released, bookings, receipts])
    }

    async fn rows(&self, customer: i64) -> Result<RowCounts, BoxError> {
        let url = &self.stores.database_url;
        on_database!(url, count_rows(url, customer))
    }
}
