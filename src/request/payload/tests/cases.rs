use std::collections::HashMap;

use bytes::Bytes;

use super::super::{Payload, form_fields, json};
use super::{FORM, JSON, MULTIPART, digest, digest_of, head, multipart};

/// Asserts that the items of one group share a digest, and that no two groups do.
#[track_caller]
fn assert_groups<T>(groups: &[&[T]], digest: impl Fn(&T) -> [u8; 32]) {
    let mut seen = HashMap::new();
    for (index, group) in groups.iter().enumerate() {
        let first = digest(&group[0]);
        for (position, item) in group.iter().enumerate() {
            assert!(digest(item) == first, "item {position} of group {index} differs");
        }
        assert_eq!(seen.insert(first, index), None, "group {index} equals an earlier one");
    }
}

#[test]
fn json_is_compared_by_value_and_nothing_is_lost() {
    let groups: &[&[&[u8]]] = &[
        &[br#"{"a":1,"b":[2]}"#, b" {\r\n\t\"b\" : [ 2 ], \"\\u0061\": 1}\n"],
        &["\"é/😀\"".as_bytes(), br#""\u00E9\/\ud83d\ude00""#],
        &[br#"{"a":1,"a":2,"b":0}"#, br#"{"a":1,"b":0,"a":2}"#],
        &[br#"{"a":2,"a":1,"b":0}"#],
        &[br#"{"a":2,"b":0}"#],
        &[b"1234567890123456789"],
        &[b"1234567890123456788"],
        &[b"0.1"],
        &[b"0.10000000000000000001"],
        &[b"1"],
        &[b"1.0"],
        &[b"\"1\""],
        &[b"0"],
        &[b"-0"],
        &[b"1e400", b" 1e400"],
        &[br#"["a","b"]"#],
        &[br#"["b","a"]"#],
        &[br#"["a\",\"b"]"#],
        &[br#""\ud800""#],
        &[br#""\ud801""#],
        &[br#""\ufffd""#],
        &[b"\"\xFE\""],
        &[b"\"a\""],
        // Not JSON, but byte for byte the canonical form of the line above.
        &[b"\"a\xFF"],
        &[b"{"],
        &[b"{ "],
        &[b""],
    ];
    assert_groups(groups, |body| digest(JSON, body));
}

#[test]
fn json_too_deep_to_parse_is_compared_as_bytes() {
    for (open, close) in [("[", "]"), (r#"{"b":0,"a":"#, "}")] {
        let nested = |depth: usize| format!("{}1{}", open.repeat(depth), close.repeat(depth));
        assert_eq!(digest(JSON, nested(128)), digest(JSON, nested(128) + " "));
        assert_eq!(json::canonical(nested(129).as_bytes()), None);
        assert_ne!(digest(JSON, nested(50_000)), digest(JSON, nested(50_001)));
    }
}

#[test]
fn member_order_is_ignored_on_both_sides_of_the_inline_limit() {
    for len in 480..520 {
        let text = "x".repeat(len);
        let sorted = digest(JSON, format!(r#"[{{"a":"{text}","b":1}}]"#));
        assert_eq!(sorted, digest(JSON, format!(r#"[{{"b":1,"a":"{text}"}}]"#)));
        assert_ne!(sorted, digest(JSON, format!(r#"[{{"b":2,"a":"{text}"}}]"#)));
    }
}

#[test]
fn repeated_names_keep_their_order_among_many_members() {
    let object = |numbers: &[u32]| {
        let members: Vec<_> = numbers.iter().map(|n| format!(r#""{}":{n}"#, n % 7)).collect();
        digest(JSON, format!("{{{}}}", members.join(",")))
    };
    for count in [100, 5000] {
        let mut numbers: Vec<u32> = (0..count).collect();
        let interleaved = object(&numbers);
        numbers.sort_by_key(|n| n % 7);
        assert_eq!(interleaved, object(&numbers));
        numbers.swap(0, 1);
        assert_ne!(interleaved, object(&numbers));
    }
}

#[test]
fn forms_and_queries_are_compared_by_decoded_bytes() {
    let groups: &[&[&str]] = &[
        &["a=1&b=x+y", "b=x%20y&%61=%31", "&a=1&&b=x+y&"],
        &["a=1&b=x%2By", "a=1&b=x%2by"],
        &["a=1&a=2&b=", "b=&a=1&a=2"],
        &["a=2&a=1&b="],
        &["a=1&a=2&b"],
        &["a=1%26a=2&b="],
        &["a=b=c", "a=b%3Dc"],
        &["a%3Db=c"],
        &["a=%FE"],
        &["a=%FF"],
        &["a=%EF%BF%BD"],
        &["a=100%", "a=100%25"],
        &["", "&"],
    ];
    assert_groups(groups, |text| digest(FORM, text));
    assert_groups(groups, |text| digest_of(&head(text, &[]), ""));
}

#[test]
fn the_query_is_not_the_body() {
    let form = |query, body| digest_of(&head(query, &[("content-type", FORM)]), body);
    assert_ne!(form("a=1", ""), form("", "a=1"));
    assert_ne!(form("a=1", "b=2"), form("a=1&b=2", ""));
}

#[test]
fn the_media_type_counts_and_its_spelling_does_not() {
    let groups: &[&[&str]] = &[
        &[JSON, "Application/JSON", "application/json;", "application/json ; Charset=\"UTF-8\""],
        &["application/json; charset=latin1", "application/json;charset=LATIN1"],
        &["application/json; charset=utf-8; charset=latin1"],
        &["application/json; v=1; w=a", "application/json;W=\"a\";charset=utf-8;\tv=1"],
        &["application/json; v=1; w=A"],
        &["application/json; v=\"1;w=a\""],
        &["application/merge-patch+json", "application/merge-patch+json; charset=utf-8"],
        &[FORM, "application/x-www-form-urlencoded; charset=UTF-8"],
        &["text/plain"],
        &["text/plain; charset=utf-8", "TEXT/plain;charset=\"UTF-8\""],
        &["nonsense"],
        &[""],
    ];
    assert_groups(groups, |content_type| digest(content_type, "{}"));
}

#[test]
fn only_utf8_json_with_one_type_and_no_encoding_is_parsed() {
    let parsed = |headers: &[(&str, &str)]| {
        digest_of(&head("", headers), "{}") == digest_of(&head("", headers), "{ }")
    };
    assert!(parsed(&[("content-type", "application/ld+json")]));
    assert!(parsed(&[("content-type", JSON), ("content-encoding", "Identity")]));
    assert!(!parsed(&[]));
    assert!(!parsed(&[("content-type", "text/plain")]));
    assert!(!parsed(&[("content-type", "application/json; charset=latin1")]));
    assert!(!parsed(&[("content-type", JSON), ("content-type", "text/plain")]));
    assert!(!parsed(&[("content-type", JSON), ("content-encoding", "gzip")]));
}

#[test]
fn the_content_encoding_counts() {
    let groups: &[&[&str]] =
        &[&["identity", ""], &["gzip", "GZIP"], &["gzip,br", "gzip, br"], &["br,gzip"]];
    assert_groups(groups, |coding| {
        digest_of(&head("", &[("content-type", JSON), ("content-encoding", coding)]), "x")
    });
}

#[test]
fn a_parts_name_file_name_type_and_content_count() {
    let groups: &[&[&[(&str, &str)]]] = &[
        &[&[("name=a", "1"), ("name=b", "2")], &[("name=\"b\"", "2"), ("name=a;", "1")]],
        &[&[("name=a", "1"), ("name=a", "2")]],
        &[&[("name=a", "2"), ("name=a", "1")]],
        &[&[("name=a", "1")]],
        &[&[("name=A", "1")]],
        &[&[("name=a", "1\r\n")]],
        &[&[("name=a; filename=\"\"", "1")]],
        &[&[("name=a; filename=ab", "1")], &[("filename=\"ab\";name=a", "1")]],
        &[&[(r#"name=a; filename="a\b""#, "1")]],
        &[&[("name=a; filename*=UTF-8''ab", "1")]],
        &[
            &[("name=a\r\nContent-Type: image/png", "1")],
            &[("name=a\r\ncontent-type:Image/PNG ", "1")],
        ],
        &[&[("name=a\r\nContent-Type: image/gif", "1")]],
        &[&[("name=a\r\nContent-Transfer-Encoding: base64", "1")]],
        &[&[]],
    ];
    assert_groups(groups, |parts| digest(MULTIPART, multipart(parts)));
}

#[test]
fn malformed_multipart_is_compared_as_bytes() {
    let groups: &[&[&str]] = &[
        &["--X\r\n\r\none\r\n\r\nrest\r\n--X--"],
        &["--X\r\n\r\ntwo\r\n\r\nrest\r\n--X--"],
        &["--X\r\nContent-Disposition: form-data; name=a\r\n\r\ncut"],
        &["--X\r\nContent-Disposition: form-data; name=a\r\n\r\ncut off"],
    ];
    assert_groups(groups, |body| digest(MULTIPART, body));
    assert_ne!(digest(MULTIPART, "x"), digest("multipart/form-data; boundary=Y", "x"));
}

#[test]
fn form_fields_finds_every_value_that_is_not_a_file() {
    let found = |content_type: &str, body: &str| {
        let head = head("_once=query", &[("content-type", content_type)]);
        form_fields(&head, &Bytes::from(body.to_owned()), "_once")
    };
    assert_eq!(found(FORM, "a=1&_once=x%2By&%5Fonce=z&_once2=no"), [&b"x+y"[..], b"z"]);
    let parts = [("name=_once", "x"), ("name=_once; filename=f", "no"), ("name=a", "no")];
    assert_eq!(found(MULTIPART, &multipart(&parts)), [b"x"]);
    assert!(found(MULTIPART, multipart(&parts).trim_end_matches("--X--\r\n")).is_empty());
    assert!(found("text/plain", "_once=x").is_empty());
}

#[test]
fn the_other_comparisons_do_as_they_say() {
    let with = |payload: &Payload, query: &str, content_type: &str, body: &'static str| {
        payload.digest(&head(query, &[("content-type", content_type)]), &Bytes::from(body))
    };
    let exact = with(&Payload::Bytes, "a&b", JSON, "{}");
    assert_eq!(exact, with(&Payload::Bytes, "a&b", JSON, "{}"));
    assert_ne!(exact, with(&Payload::Bytes, "b&a", JSON, "{}"));
    assert_ne!(exact, with(&Payload::Bytes, "a&b", "Application/JSON", "{}"));
    assert_ne!(exact, with(&Payload::Bytes, "a&b", JSON, "{ }"));

    let length = Payload::from_fn(|_, body| body.len().to_string());
    assert_eq!(with(&length, "a", JSON, "12"), with(&length, "b", FORM, "34"));
    assert_ne!(with(&length, "a", JSON, "12"), with(&length, "a", JSON, "123"));

    assert_eq!(with(&Payload::Ignore, "", JSON, "{}"), None);
}
