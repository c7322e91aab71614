//! The shop's own tables: written in a step's transaction, or through the pool.

use sqlx::{AssertSqlSafe, Database, Executor, Pool, query, query_as};
use tower_once::{BoxError, Tx};

use super::Db;
use crate::api::{Ask, Order, random_id};
use crate::auth::User;
use crate::drill::{RowCounts, stage};

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS payment_orders (
        id VARCHAR(32) NOT NULL PRIMARY KEY,
        customer BIGINT NOT NULL,
        cents BIGINT NOT NULL,
        state VARCHAR(16) NOT NULL
    );
    CREATE TABLE IF NOT EXISTS payment_bookings (
        id VARCHAR(32) NOT NULL PRIMARY KEY,
        order_id VARCHAR(32) NOT NULL,
        charge VARCHAR(64) NOT NULL
    )";

pub async fn reserve(tx: Tx<Db>, user: User, ask: &Ask) -> Result<Order, BoxError> {
    Ok(insert_order(&tx, random_id(), user, ask).await?)
}

pub async fn book(tx: Tx<Db>, order: &Order, charge: &str) -> Result<(), BoxError> {
    Ok(insert_booking(&tx, random_id(), order, charge).await?)
}

pub async fn release(tx: Tx<Db>, order: &Order) -> Result<(), BoxError> {
    Ok(release_order(&tx, order).await?)
}

#[derive(Clone)]
pub struct Rows(pub Pool<Db>);

impl Rows {
    pub async fn connect(url: &str) -> Result<Self, BoxError> {
        let pool = Pool::<Db>::connect(url).await?;
        if Db::NAME == "SQLite" {
            // Readers and the one writer do not wait for each other.
            pool.execute("PRAGMA journal_mode = WAL").await?;
        }
        pool.execute(SCHEMA).await?;
        Ok(Self(pool))
    }

    pub async fn reserve(&self, id: String, user: User, ask: &Ask) -> sqlx::Result<Order> {
        insert_order(&self.0, id, user, ask).await
    }

    pub async fn book(&self, id: String, order: &Order, charge: &str) -> sqlx::Result<()> {
        insert_booking(&self.0, id, order, charge).await
    }

    pub async fn release(&self, order: &Order) -> sqlx::Result<()> {
        release_order(&self.0, order).await
    }

    pub async fn find_order(&self, id: String) -> sqlx::Result<Option<Order>> {
        let select = query_as(sql("SELECT customer, cents FROM payment_orders WHERE id = ?"));
        let row = select.bind(&id).fetch_optional(&self.0).await?;
        Ok(row.map(|(customer, cents)| Order { id, customer, cents }))
    }

    pub async fn find_booking(&self, id: String) -> sqlx::Result<Option<()>> {
        let select = query(sql("SELECT 1 FROM payment_bookings WHERE id = ?"));
        Ok(select.bind(id).fetch_optional(&self.0).await?.map(drop))
    }

    pub async fn is_released(&self, order: &Order) -> sqlx::Result<bool> {
        let select = query(sql("SELECT 1 FROM payment_orders WHERE id = ? AND state = 'released'"));
        Ok(select.bind(&order.id).fetch_optional(&self.0).await?.is_some())
    }

    pub async fn count(&self, customer: i64) -> sqlx::Result<RowCounts> {
        let select = query_as(sql("
            SELECT COUNT(DISTINCT o.id), COUNT(CASE WHEN state = 'released' THEN 1 END), COUNT(b.id)
            FROM payment_orders o LEFT JOIN payment_bookings b ON b.order_id = o.id
            WHERE customer = ?"));
        let (orders, released, bookings) = select.bind(customer).fetch_one(&self.0).await?;
        Ok(RowCounts { orders, released, bookings })
    }
}

async fn insert_order(
    db: impl Executor<'_, Database = Db>,
    id: String,
    User(customer): User,
    ask: &Ask,
) -> sqlx::Result<Order> {
    let cents = i64::from(ask.cents.get());
    let insert = query(sql("INSERT INTO payment_orders VALUES (?, ?, ?, 'reserved')"));
    stage("reserve", insert.bind(&id).bind(customer).bind(cents).execute(db)).await?;
    Ok(Order { id, customer, cents })
}

async fn insert_booking(
    db: impl Executor<'_, Database = Db>,
    id: String,
    order: &Order,
    charge: &str,
) -> sqlx::Result<()> {
    let insert = query(sql("INSERT INTO payment_bookings VALUES (?, ?, ?)"));
    stage("book", insert.bind(id).bind(&order.id).bind(charge).execute(db)).await.map(drop)
}

async fn release_order(db: impl Executor<'_, Database = Db>, order: &Order) -> sqlx::Result<()> {
    let update = query(sql("UPDATE payment_orders SET state = 'released' WHERE id = ?"));
    update.bind(&order.id).execute(db).await.map(drop)
}

/// PostgreSQL numbers its placeholders.
fn sql(text: &'static str) -> AssertSqlSafe<String> {
    let placeholders = if Db::NAME == "PostgreSQL" { text.matches('?').count() } else { 0 };
    let number = |text: String, place| text.replacen('?', &format!("${place}"), 1);
    AssertSqlSafe((1..=placeholders).fold(text.to_owned(), number))
}
