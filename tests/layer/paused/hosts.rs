//! A submit belongs to the host name that began it, though its scope does not name the tenant.

use std::io;

use axum::Router;
use futures_util::TryStreamExt;
use http::Response;
use tokio::time::sleep;
use tower_once::{Identity, OnDoubt, Resolution, StepError, Steps};

use crate::kit::{Handler, SECOND, Stores, Submit, form, keyed, once, order};

fn at(host: &str) -> Submit {
    keyed().header("host", host)
}

#[tokio::test(start_paused = true)]
async fn another_name_gets_no_response_and_runs_nothing() {
    for identity in [Identity::Key, Identity::KeyOrContent, Identity::Content, Identity::Token] {
        let (stores, handler) = (Stores::memory(), Handler::default());
        let layers =
            [0, 1].map(|at| stores.once(at).identity(identity).wait(60 * SECOND).build().unwrap());
        let token = layers[0].issue_token(&order().head()).await.unwrap();
        let apps = layers.map(|layer| handler.router().layer(layer));
        let submit = if identity == Identity::Key { keyed() } else { form(&token, "tea") };
        let [a, b] = ["a.example", "b.example"].map(|host| submit.clone().header("host", host));
        let first = a.clone().doing("hold 303").spawn(&apps[0]);
        handler.has_started(1).await;
        let [twin, here, elsewhere] =
            [(&a, 0), (&b, 0), (&b, 1)].map(|(it, at)| it.spawn(&apps[at]));
        sleep(SECOND).await;
        handler.release();

        assert_eq!(first.await.unwrap(), "303 run 1");
        assert_eq!(twin.await.unwrap(), "303 run 1 again");
        for refusal in [here.await.unwrap(), elsewhere.await.unwrap(), b.send(&apps[1]).await] {
            assert_eq!(refusal, "409 duplicate", "{identity:?}");
            assert_eq!(refusal.problem().get("first_status"), None);
        }
        assert_eq!(a.send(&apps[1]).await, "303 run 1 again");
        assert_eq!(handler.runs(), 1);
    }
}

#[tokio::test]
async fn a_name_is_the_same_in_any_spelling_and_an_ip_address_is_none() {
    let over_http2 = |host: &str| keyed().to("POST", &format!("https://{host}/orders"));
    let proxied = |names: &str| at("10.0.0.1:8080").header("x-forwarded-host", names);
    let pooled = |name: &str| at("pool.internal").header("x-forwarded-host", name);
    for (first, second, is_same) in [
        (at("a.example"), at("A.Example"), true),
        (at("a.example"), at("a.example.:443"), true),
        (at("a.example:8080"), at("a.example:8081"), true),
        (at("a.example"), over_http2("A.example:443"), true),
        (at("a.example"), over_http2("a.example").header("host", "a.example"), true),
        (at("a.example"), proxied("A.example:443"), true),
        (proxied("a.example, 10.0.0.2"), proxied("a.example,10.0.0.3, a.example"), true),
        (proxied("a.example, edge"), proxied("a.example").also("x-forwarded-host", "edge"), true),
        (pooled("a.example"), pooled("a.example"), true),
        (at("10.0.0.1:3000"), at("10.0.0.2:3000"), true),
        (at("[2001:db8::1]:3000"), at("[2001:DB8::2]"), true),
        (at("a.example"), at("10.0.0.1"), true),
        (at("a.example"), over_http2("[::1]:3000"), true),
        (at("a.example"), keyed(), true),
        (keyed(), at("a.example"), true),
        (at("a.example"), at("www.a.example"), false),
        (at("a.example"), at("10.0.0.1.example"), false),
        (at("a.example"), at("a.example").also("host", "b.example"), false),
        (at("a_1.example"), at("a_2.example"), false),
        (over_http2("a.example"), over_http2("b.example"), false),
        (proxied("a.example"), proxied("b.example"), false),
        (proxied("a.example, edge.internal"), proxied("b.example, edge.internal"), false),
        (pooled("a.example"), pooled("b.example"), false),
        // The client wrote the first name, and the proxy added the true one.
        (pooled("a.example"), pooled("a.example, b.example"), false),
        (at("a.example"), at("b.example").header("x-forwarded-host", "a.example"), false),
    ] {
        let app = Handler::default().behind(once());
        assert_eq!(first.send(&app).await, "201 run 1");
        let expected = if is_same { "201 run 1 again" } else { "409 duplicate" };
        assert_eq!(second.send(&app).await, expected, "{:?} then {:?}", first.0, second.0);
    }
}

#[tokio::test]
async fn any_host_serves_one_record_under_every_name() {
    let (handler, stores) = (Handler::default(), Stores::memory());
    let bound = handler.behind(stores.once(0));
    let any = handler.behind(stores.once(1).any_host());
    for (run, app) in [(1, &bound), (2, &any)] {
        let at = |host| at(host).key(run.to_string());
        assert_eq!(at("a.example").send(app).await, &*format!("201 run {run}"));
        assert_eq!(at("b.example").send(&any).await, &*format!("201 run {run} again"));
    }
    assert_eq!(handler.runs(), 2);
}

#[tokio::test]
async fn only_the_first_name_reruns_a_doubt_and_a_retry_by_address_does_not_unbind_it() {
    let handler = Handler::default();
    let app = handler.behind(once().on_doubt(OnDoubt::Rerun));
    assert_eq!(at("a.example").doing("500").send(&app).await, "500 run 1");
    assert_eq!(at("b.example").send(&app).await, "500 in-doubt");
    assert_eq!(at("10.0.0.1").send(&app).await, "201 run 2");
    assert_eq!(at("b.example").send(&app).await, "409 duplicate");
    assert_eq!(at("a.example").send(&app).await, "201 run 2 again");
}

#[tokio::test(start_paused = true)]
async fn only_the_first_name_resumes_a_submit() {
    for resumed_at in ["a.example", "10.0.0.1"] {
        let handler = Handler::default();
        let counted = handler.clone();
        let pay = async move |steps: Steps| {
            let run = counted.count(None);
            let mail = async |_| if run == 1 { Err(io::Error::other("no answer")) } else { Ok(()) };
            steps.step("mail").repeatable().run(mail).await?;
            Ok::<_, StepError>("paid")
        };
        let app = Router::new().fallback(pay).layer(once().resumable().build().unwrap());
        assert_eq!(at("a.example").send(&app).await, "500 in-doubt");
        sleep(60 * SECOND).await;
        let refusal = at("b.example").send(&app).await;
        assert_eq!((&*refusal.summary(), handler.runs()), ("500 in-doubt", 1));
        assert!(!refusal.headers.contains_key("retry-after"));
        assert_eq!(at(resumed_at).send(&app).await, "200 paid");
        assert_eq!(at("b.example").send(&app).await, "409 duplicate");
        assert_eq!(handler.runs(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_doubt_keeps_its_name_whoever_settles_it() {
    let receipt = || Resolution::Done(Response::new("receipt".into()));
    for settler in ["resolve", "resolve_doubt", "sweep", "retry"] {
        let layer = once().reconcile("orders", move |_| async move { Ok(receipt()) });
        let (handler, layer) = (Handler::default(), layer.build().unwrap());
        let app = handler.router().layer(layer.clone());
        at("a.example").doing("500").send(&app).await;
        assert_eq!(at("b.example").send(&app).await, "500 in-doubt");
        let doubt = layer.doubts().try_collect::<Vec<_>>().await.unwrap().remove(0);
        match settler {
            "resolve" => layer.resolve(&doubt.record_id(), receipt()).await.unwrap(),
            "resolve_doubt" => layer.resolve_doubt(&doubt, receipt()).await.unwrap(),
            "sweep" => assert_eq!(layer.sweep().await.unwrap().done, 1),
            _ => assert_eq!(at("10.0.0.1").send(&app).await, "200 receipt again"),
        }
        assert_eq!(at("b.example").send(&app).await, "409 duplicate", "{settler}");
        assert_eq!(at("a.example").send(&app).await, "200 receipt again");
        assert_eq!(handler.runs(), 1);
    }
}
