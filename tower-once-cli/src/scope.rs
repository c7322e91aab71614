//! The text of `--scope`, which is read from left to right as a chain of `Scope`'s methods is.

use tower_once::Scope;

use crate::failure::Failure;

/// Also bounds how deeply parentheses can nest.
const MAX_WORDS: usize = 64;

pub fn parse(text: &str) -> Result<Scope, Failure> {
    let spaced = text.replace('(', " ( ").replace(')', " ) ");
    let words = Vec::from_iter(spaced.split_whitespace());
    let scope = (words.len() <= MAX_WORDS).then(|| chain(&mut words.into_iter(), None));
    scope.flatten().ok_or_else(|| {
        Failure::usage(
            "--scope takes extension, header:NAME, cookie:NAME, host or shared, or several of \
             them joined by `and` or `or`, as in 'host and (extension or cookie:session)'",
        )
    })
}

/// Reads up to and including the word `end`.
fn chain<'a>(words: &mut impl Iterator<Item = &'a str>, end: Option<&str>) -> Option<Scope> {
    let mut scope = part(words)?;
    loop {
        scope = match words.next() {
            Some("and") => scope.and(part(words)?),
            Some("or") => scope.or(part(words)?),
            word => return (word == end).then_some(scope),
        };
    }
}

fn part<'a>(words: &mut impl Iterator<Item = &'a str>) -> Option<Scope> {
    let word = words.next()?;
    Some(match word.split_once(':').unwrap_or((word, "")) {
        ("(", "") => chain(words, Some(")"))?,
        // A record's id says that a function found the user, and not which function it was.
        ("extension" | "from_fn", "") => Scope::from_fn(|_| None::<String>),
        ("host", "") => Scope::host(),
        ("shared", "") => Scope::shared(),
        ("header", name) if !name.is_empty() => Scope::header(name),
        ("cookie", name) if !name.is_empty() => Scope::cookie(name),
        _ => return None,
    })
}
