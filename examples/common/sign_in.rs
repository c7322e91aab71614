//! The examples' sign-in: each user has a secret bearer token. Put your own in its place.
//!
//! `USERS` lists the accounts, as in `alice:TOKEN,bob:TOKEN`. Without it there is one user, `demo`,
//! whose token is new at each start and is printed as a line to paste.

use std::collections::HashMap;
use std::env::{self, VarError};
use std::sync::Arc;

use headers::authorization::Bearer;
use headers::{Authorization, HeaderMapExt};
use http::HeaderMap;
use sha2::{Digest, Sha256};

/// The name of a user who has signed in.
#[derive(Clone)]
pub struct User(pub String);

/// Holds digests, so the time that a lookup takes reveals nothing about a token.
#[derive(Clone)]
pub struct Users(Arc<HashMap<[u8; 32], User>>);

impl Users {
    /// Each account is a name and a token.
    pub fn new(accounts: &[(impl AsRef<str>, impl AsRef<str>)]) -> Self {
        let entries = accounts
            .iter()
            .map(|(name, token)| (digest(token.as_ref()), User(name.as_ref().to_owned())));
        Self(Arc::new(entries.collect()))
    }

    /// The user whose token is in the `Authorization` header.
    pub fn sign_in(&self, headers: &HeaderMap) -> Option<User> {
        let bearer = headers.typed_get::<Authorization<Bearer>>()?;
        self.0.get(&digest(bearer.token())).cloned()
    }
}

/// Returns at least one account.
pub fn accounts_from_env() -> Result<Vec<(String, String)>, &'static str> {
    const USAGE: &str = "USERS must look like alice:TOKEN,bob:TOKEN, with names of 1 to 64 bytes \
                         and a different token for each";
    let list = match env::var("USERS") {
        Ok(list) => list,
        Err(VarError::NotUnicode(_)) => return Err(USAGE),
        Err(VarError::NotPresent) => {
            let token = format!("{:032x}", rand::random::<u128>());
            eprintln!("To sign in as the user demo, run:\n  export TOKEN={token}");
            format!("demo:{token}")
        }
    };
    let mut accounts = Vec::new();
    for account in list.split(',') {
        let (name, token) = account.split_once(':').ok_or(USAGE)?;
        let (name, token) = (name.trim().to_owned(), token.trim().to_owned());
        let is_taken = accounts.iter().any(|(_, other)| *other == token);
        if !(1..=64).contains(&name.len()) || token.is_empty() || is_taken {
            return Err(USAGE);
        }
        accounts.push((name, token));
    }
    Ok(accounts)
}

fn digest(token: &str) -> [u8; 32] {
    Sha256::digest(token).into()
}
