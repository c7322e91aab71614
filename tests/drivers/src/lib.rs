//! The manual's recipes for `Completion`, each with its own driver on a real PostgreSQL server.
//!
//! The recipes run exactly as the manual shows them. A proxy stops their statements, so that a
//! fault falls at a chosen point.
#![cfg(test)]

#[path = "../../sql/client.rs"]
#[expect(dead_code)]
mod client;
mod scenarios;
mod shop;
#[path = "../../sql/tap.rs"]
#[expect(dead_code)]
mod tap;

mod recipes {
    pub mod diesel;
    pub mod sea_orm;
    pub mod tokio_postgres;
}

mod schema {
    diesel::table! {
        orders (item) {
            item -> Text,
        }
    }
}

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use tower_once::BoxError;

/// An application's usual error type: any error becomes a 500.
pub struct AppError(BoxError);

impl<E: Into<BoxError>> From<E> for AppError {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for AppError {
    fn into_response(self) -> Response {
        (StatusCode::INTERNAL_SERVER_ERROR, format!("{:?}", self.0)).into_response()
    }
}

#[test]
fn the_manual_shows_the_tested_recipes() {
    let recipes = [
        include_str!("recipes/diesel.rs"),
        include_str!("recipes/sea_orm.rs"),
        include_str!("recipes/tokio_postgres.rs"),
    ];
    for recipe in recipes {
        let block = format!("```rust,ignore\n{recipe}```");
        assert!(include_str!("../../../docs/sql.md").contains(&block), "{recipe}");
    }
}
