//! The README's first example, pasted into a new crate outside the workspace.
#![cfg(unix)]

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use serde_json::Value;
use testbed::{Process, Redis};

const README: &str = include_str!("../README.md");
const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// The first code block that contains `text`.
fn block(text: &str) -> &'static str {
    let mut blocks = README.split("```").skip(1).step_by(2);
    let block = blocks.find(|block| block.contains(text)).expect(text);
    block.split_once('\n').unwrap().1
}

fn shell(script: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-ec", script]).env("no_proxy", "*");
    // Cargo works offline in this workspace's target folder, so that it reuses what is built there.
    shell.env("CARGO_NET_OFFLINE", "true").env("CARGO_PROFILE_DEV_DEBUG", "false");
    shell.env("CARGO_TARGET_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap());
    // Build scripts watch the variables that Cargo sets for a test, and would run again.
    for (name, _) in env::vars() {
        if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
            shell.env_remove(name);
        }
    }
    shell
}

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs the install lines in `parent`, and returns the new crate's folder.
fn install(parent: &Path) -> PathBuf {
    let lines = block("cargo new").replace("../tower-once", r#""$REPOSITORY""#);
    output_of(shell(&lines).env("REPOSITORY", REPOSITORY).current_dir(parent));
    let folder = parent.join("shop");
    fs::copy(Path::new(REPOSITORY).join("Cargo.lock"), folder.join("Cargo.lock")).unwrap();
    folder
}

fn build(folder: &Path, program: &str) -> PathBuf {
    fs::write(folder.join("src/main.rs"), program).unwrap();
    let mut cargo = shell("cargo build --message-format=json-render-diagnostics");
    let messages = output_of(cargo.current_dir(folder));
    let mut messages = messages.lines().map(|line| line.parse::<Value>().unwrap());
    messages.find_map(|message| message["executable"].as_str().map(PathBuf::from)).unwrap()
}

/// Starts `program` on a port of its own, and sends it the README's requests.
fn follow_the_curl_lines(program: &Path, redis: Option<&Redis>) {
    // The README's own values name fixed ports, where something else may be listening.
    let mut command = Command::new(program);
    command.env_clear().env("ADDRESS", "127.0.0.1:0").env("TOKEN", "secret");
    command.envs(redis.map(|redis| ("REDIS_URL", redis.url())));
    for (name, _) in command.get_envs() {
        assert!(block("export ").contains(&format!(" {}=", name.display())), "{name:?}");
    }
    let mut server = Process::start(command.stdout(Stdio::piped()));
    let line = BufReader::new(server.child().stdout.take().unwrap()).lines().next();
    let line = line.expect("the program starts").unwrap();
    let address = line.strip_prefix("Listening on ").unwrap();
    let run = |lines, token| output_of(shell(lines).env("ADDRESS", address).env("TOKEN", token));

    let lines = block("curl ");
    let with_status = lines.replace("curl ", "curl -w '%{http_code}' ");
    for wrong in ["", "secre", "secrets"] {
        assert_eq!(run(&with_status, wrong).replace('\n', ""), "401".repeat(5));
    }
    // The orders' numbers count the handler's runs.
    let (printed, expected) = (run(lines, "secret"), block("order 1"));
    // A busy machine can hold the second click back until the first has ended.
    let is_refused = printed.contains(r#""code":"duplicate""#);
    let refusal = printed.find('{').zip(printed.rfind('}')).filter(|_| is_refused);
    match refusal {
        Some((start, end)) => {
            let others = printed.replace(&printed[start..=end], "");
            assert_eq!(others, expected.split_once('\n').unwrap().1);
        }
        None => assert_eq!(printed, expected),
    }
}

#[tokio::test]
#[ignore = "needs redis-server and curl"]
async fn the_first_example_prints_what_the_readme_shows() {
    let parent = tempfile::tempdir().unwrap();
    let (folder, program) = (install(parent.path()), block("fn main"));

    let on_redis = build(&folder, program);
    let redis = Redis::start().await;
    follow_the_curl_lines(&on_redis, Some(&redis));
    assert_ne!(redis.records().await, 0);

    let lines = program.lines().filter(|line| !line.contains("RedisStore"));
    let in_memory = lines.collect::<Vec<_>>().join("\n").replace("// let store", "let store");
    follow_the_curl_lines(&build(&folder, &in_memory), None);
}
