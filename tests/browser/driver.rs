//! Headless Chromium, driven through ChromeDriver.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use axum::body::{Body, to_bytes};
use http::{Method, Request};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use serde_json::{Value, json};
use tempfile::TempDir;
use testbed::{Process, eventually, free_port};

/// WebDriver's code for the Enter key.
const ENTER: char = '\u{e007}';

/// A browser with an empty profile. It ends when this is dropped.
pub struct Browser {
    port: u16,
    session: String,
    _driver: Process,
    _profile: TempDir,
}

impl Browser {
    pub async fn start(back_forward_cache: bool) -> Self {
        let (port, profile) = (free_port(), TempDir::new().unwrap());
        let mut arguments = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--disable-sync",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-dev-shm-usage",
            "--no-first-run",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--accept-lang=en",
            // Chromium ends when the pipe closes, so it cannot outlive its driver.
            "--remote-debugging-pipe",
            "--window-size=1160,860",
        ];
        // Chromium does not start as root with its sandbox on.
        if profile.path().metadata().unwrap().uid() == 0 {
            arguments.push("--no-sandbox");
        }
        let data_dir = format!("--user-data-dir={}", profile.path().display());
        arguments.push(&data_dir);
        if !back_forward_cache {
            arguments.push("--disable-features=BackForwardCache");
        }
        let capabilities = json!({"capabilities": {"alwaysMatch": {
            // Otherwise the driver would hold a second click until the first one's page is there.
            "pageLoadStrategy": "none",
            "goog:chromeOptions": {"args": arguments},
        }}});

        let mut command = Command::new("chromedriver");
        command.arg(format!("--port={port}")).stdout(Stdio::null()).stderr(Stdio::null());
        let driver = Process::start(&mut command);
        let mut browser = Self { port, session: String::new(), _driver: driver, _profile: profile };
        let listens = || async { TcpStream::connect((Ipv4Addr::LOCALHOST, port)).ok() };
        eventually("chromedriver listens", listens).await;
        let created = browser.post("", capabilities).await;
        browser.session = format!("/{}", created["sessionId"].as_str().unwrap());
        browser
    }

    pub async fn open(&self, url: &str) {
        self.navigate(self.post("/url", json!({"url": url}))).await;
    }

    pub async fn reload(&self) {
        self.navigate(self.post("/refresh", json!({}))).await;
    }

    pub async fn back(&self) {
        self.navigate(self.post("/back", json!({}))).await;
    }

    /// Presses the mouse on a button `times` times, at a person's pace, and waits for the page.
    pub async fn click(&self, selector: &str, times: usize) {
        let button = self.element(selector).await;
        self.run("arguments[0].scrollIntoView({block: 'nearest'})", json!([button])).await;
        let mut actions = vec![json!({"type": "pointerMove", "origin": button, "x": 0, "y": 0})];
        for click in 0..times {
            actions.extend([
                json!({"type": "pause", "duration": if click == 0 { 0 } else { 250 }}),
                json!({"type": "pointerDown", "button": 0}),
                json!({"type": "pointerUp", "button": 0}),
            ]);
        }
        let mouse = json!({"actions": [{"type": "pointer", "id": "mouse", "actions": actions}]});
        self.navigate(self.post("/actions", mouse)).await;
    }

    /// Replaces the text of an input by typing.
    pub async fn fill(&self, selector: &str, text: &str) {
        let element = self.element(selector).await;
        let id = element.as_object().and_then(|one| one.values().next()?.as_str()).unwrap();
        self.post(&format!("/element/{id}/clear"), json!({})).await;
        self.post(&format!("/element/{id}/value"), json!({"text": text})).await;
    }

    /// Types each text into the focused field and presses Enter. Only then waits for the page.
    pub async fn enter_each(&self, texts: &[&str]) {
        let mut actions = Vec::new();
        for text in texts {
            actions.push(json!({"type": "pause", "duration": 500}));
            for key in text.chars().chain([ENTER]) {
                actions.extend(["keyDown", "keyUp"].map(|way| json!({"type": way, "value": key})));
            }
        }
        let keyboard = json!({"actions": [{"type": "key", "id": "keyboard", "actions": actions}]});
        self.navigate(self.post("/actions", keyboard)).await;
    }

    /// Runs the body of a function in the page.
    pub async fn run(&self, script: &str, arguments: Value) -> Value {
        self.post("/execute/sync", json!({"script": script, "args": arguments})).await
    }

    /// Has this tab ask for pages in `languages`, such as `zh-CN,zh`.
    pub async fn ask_for(&self, languages: &str) {
        let agent = json!({"userAgent": "Chromium", "acceptLanguage": languages});
        self.devtools("Emulation.setUserAgentOverride", agent).await;
    }

    /// Gives this tab a phone's screen, 390 px wide.
    pub async fn use_phone(&self) {
        let screen = json!({"width": 390, "height": 664, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", screen).await;
    }

    pub async fn clear_cookies(&self) {
        self.devtools("Network.clearBrowserCookies", json!({})).await;
    }

    pub async fn clear_http_cache(&self) {
        self.devtools("Network.clearBrowserCache", json!({})).await;
    }

    /// A property, such as `textContent`, of every element that matches.
    pub async fn read(&self, selector: &str, property: &str) -> Vec<String> {
        let script =
            "return [...document.querySelectorAll(arguments[0])].map(e => e[arguments[1]])";
        serde_json::from_value(self.run(script, json!([selector, property])).await).unwrap()
    }

    pub async fn text(&self, selector: &str) -> Vec<String> {
        self.read(selector, "textContent").await
    }

    pub async fn current_tab(&self) -> Value {
        self.send(Method::GET, "/window", Body::empty()).await.unwrap()
    }

    pub async fn new_tab(&self) -> Value {
        self.post("/window/new", json!({"type": "tab"})).await["handle"].take()
    }

    pub async fn switch_to(&self, tab: &Value) {
        self.post("/window", json!({"handle": tab})).await;
    }

    /// Closes every tab, and goes on in a new one with no history or settings.
    pub async fn start_afresh(&self) {
        let old = self.send(Method::GET, "/window/handles", Body::empty()).await.unwrap();
        let new = self.new_tab().await;
        for tab in old.as_array().unwrap() {
            self.switch_to(tab).await;
            self.send(Method::DELETE, "/window", Body::empty()).await.unwrap();
        }
        self.switch_to(&new).await;
    }

    async fn devtools(&self, command: &str, parameters: Value) {
        self.post("/goog/cdp/execute", json!({"cmd": command, "params": parameters})).await;
    }

    async fn element(&self, selector: &str) -> Value {
        self.post("/element", json!({"using": "css selector", "value": selector})).await
    }

    /// Does `action`, then waits until another document has loaded, or come back from history.
    async fn navigate(&self, action: impl Future) {
        let run = |script: &str| {
            let call = json!({"script": script, "args": []});
            self.send(Method::POST, "/execute/sync", call.to_string().into())
        };
        let mark = format!("document.leftAt === '{}'", rand::random::<u64>());
        run(&mark.replace("===", "=")).await.unwrap();
        action.await;
        let arrived = format!("return !({mark}) && document.readyState === 'complete'");
        // A script fails if its document goes away under it.
        let check = || async { (run(&arrived).await == Ok(json!(true))).then_some(()) };
        eventually("the next page has loaded", check).await;
    }

    async fn post(&self, path: &str, body: Value) -> Value {
        let reply = self.send(Method::POST, path, body.to_string().into()).await;
        reply.unwrap_or_else(|error| panic!("{path} {body} failed: {}", error["message"]))
    }

    async fn send(&self, method: Method, path: &str, body: Body) -> Result<Value, Value> {
        let url = format!("http://127.0.0.1:{}/session{}{path}", self.port, self.session);
        let request = Request::builder().method(method).uri(url).body(body).unwrap();
        let response = Client::builder(TokioExecutor::new()).build_http().request(request);
        let response = tokio::time::timeout(Duration::from_secs(120), response).await;
        let (head, body) = response.expect("chromedriver answers").unwrap().into_parts();
        let body = to_bytes(Body::new(body), 1 << 24).await.unwrap();
        let value = serde_json::from_slice::<Value>(&body).unwrap()["value"].take();
        if head.status.is_success() { Ok(value) } else { Err(value) }
    }
}

impl Drop for Browser {
    /// Has the driver close Chromium first, so that nothing writes to the profile as it is removed.
    fn drop(&mut self) {
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).and_then(|mut stream| {
            stream.set_read_timeout(Some(Duration::from_secs(20)))?;
            stream.write_all(b"GET /shutdown HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")?;
            stream.read(&mut [0])
        });
    }
}
