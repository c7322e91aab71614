//! The places at which the drill can kill a server. Your own code needs none of this.

use std::env;
use std::future::pending;

use axum::response::Response;

/// Runs `effect`, and halts before or after it if `HALT_AT` says so.
pub async fn stage<T, E>(name: &str, effect: impl Future<Output = Result<T, E>>) -> Result<T, E> {
    reach(&format!("before {name}")).await;
    let value = effect.await?;
    reach(&format!("after {name}")).await;
    Ok(value)
}

pub async fn before_the_reply(response: Response) -> Response {
    if response.status().is_success() {
        reach("before the reply").await;
    }
    response
}

async fn reach(place: &str) {
    if env::var("HALT_AT").is_ok_and(|wanted| wanted == place) {
        println!("halted {place}");
        pending::<()>().await;
    }
}
