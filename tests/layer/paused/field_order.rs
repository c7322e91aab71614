//! Where other fields stand between the values of a repeated name, their order counts.

use tower_once::OnDoubt;

use crate::kit::{Handler, Submit, keyed, once};

const PLACES: [fn(&str) -> Submit; 3] = [in_query, in_form, in_multipart];

fn in_query(fields: &str) -> Submit {
    keyed().to("POST", &format!("/orders?{fields}"))
}

fn in_form(fields: &str) -> Submit {
    keyed().body("application/x-www-form-urlencoded", fields.to_owned())
}

fn in_multipart(fields: &str) -> Submit {
    let part = |field: &str| {
        let (name, value) = field.split_once('=').unwrap();
        format!("--b\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
    };
    let parts: String = fields.split('&').map(part).collect();
    keyed().body("multipart/form-data; boundary=b", parts + "--b--\r\n")
}

#[tokio::test]
async fn order_counts_only_where_a_repeated_name_is_interleaved() {
    for (first, second, is_same) in [
        ("id=1&gift=on&id=2", "id=1&gift=on&id=2", true),
        ("id=1&id=2&gift=on", "gift=on&id=1&id=2", true),
        ("id=1&gift=on", "gift=on&id=1", true),
        ("id=1&gift=on&id=2", "id=1&id=2&gift=on", false),
        ("id=1&id=2&gift=on", "id=1&gift=on&id=2", false),
        ("id=1&gift=on&id=2&id=3", "id=1&id=2&gift=on&id=3", false),
        ("id=1&n=5&id=2&n=6", "id=1&id=2&n=5&n=6", false),
        ("id=&gift=&id=", "id=&id=&gift=", false),
    ] {
        for place in PLACES {
            let handler = Handler::default();
            let app = handler.behind(once());
            assert_eq!(place(first).send(&app).await, "201 run 1");
            let expected = if is_same { "201 run 1 again" } else { "422 key-reused" };
            assert_eq!(place(second).send(&app).await, expected, "{:?}", place(second).0);
            assert_eq!(handler.runs(), 1);
        }
    }
}

#[tokio::test]
async fn escapes_do_not_move_a_field_and_a_query_does_not_hide_a_body() {
    let app = Handler::default().behind(once());
    let submit = |query: &str, body| in_form(body).to("POST", &format!("/orders?{query}"));
    let (mixed, grouped) = ("id=1&gift=a+b&id=2", "id=1&id=2&gift=a+b");
    assert_eq!(submit(mixed, grouped).send(&app).await, "201 run 1");
    assert_eq!(submit("%69d=%31&&gift=a%20b&id=2&", grouped).send(&app).await, "201 run 1 again");
    for (query, body) in [(grouped, mixed), (mixed, mixed), (grouped, grouped)] {
        assert_eq!(submit(query, body).send(&app).await, "422 key-reused");
    }
}

#[tokio::test(start_paused = true)]
async fn another_order_reruns_no_doubt_and_is_no_double_click() {
    for place in PLACES {
        let (first, other) = (place("id=1&gift=on&id=2"), place("id=1&id=2&gift=on"));
        let handler = Handler::default();
        let app = handler.behind(once().on_doubt(OnDoubt::Rerun));
        assert_eq!(first.clone().doing("500").send(&app).await, "500 run 1");
        assert_eq!(other.send(&app).await, "422 key-reused");
        assert_eq!(first.send(&app).await, "201 run 2");
        assert_eq!(other.send(&app).await, "422 key-reused");

        let [first, other] = [first, other].map(|it| it.without("idempotency-key").doing("303"));
        assert_eq!(first.send(&app).await, "303 run 3");
        assert_eq!(other.send(&app).await, "409 duplicate");
        assert_eq!(first.send(&app).await, "303 run 3 again");
    }
}
