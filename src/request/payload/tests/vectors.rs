//! Digests are stored, so these may never change. They were calculated from the specification in
//! `docs/payloads.md` by a separate program.

use bytes::Bytes;

use super::super::Payload;
use super::{FORM, JSON, MULTIPART, digest, digest_of, head, multipart};

#[track_caller]
fn assert_hex(digest: [u8; 32], expected: &str) {
    assert_eq!(hex::encode(digest), expected);
}

#[test]
fn json_digests_are_stable() {
    assert_hex(
        digest(JSON, r#"{"to": "bob", "amount": 10.50}"#),
        "c501ef9a9508ec76b2f5028c9c8959fc69a6fbeafc03748807542537dc14d6c1",
    );
    let head =
        head("b=2&a=%FF+x&flag", &[("content-type", "application/LD+json; V=1; charset=utf-8")]);
    assert_hex(
        digest_of(&head, r#"{"ab":[null,true,false,-1E+2],"a":"\u00e9\n","":{},"a":0}"#),
        "56624f884afe3c00bb05bb54e0fadf13fa4a6e2fe57d5dbdc2426907567c5dbd",
    );
    // The first object is 512 bytes long, and the second 513.
    let [inline, hashed] = [498, 499].map(|len| format!(r#"{{"b":"{}","a":1}}"#, "x".repeat(len)));
    assert_hex(
        digest(JSON, format!("[{inline},{hashed}]")),
        "c5f60ea7ed5c3c23b8cbe5b7d6c0c901188fdc6cd2c3f0c7a97a7870ffa42401",
    );
}

#[test]
fn form_digests_are_stable() {
    assert_hex(
        digest(FORM, "to=bob&amount=10.50"),
        "cc0f623ec5b6ea0a74013ecd247cb4650fe967cffc8996628ab9093743577dac",
    );
    assert_hex(
        digest(FORM, format!("a={}", "x".repeat(200))),
        "7d7c3d54d69d86b61e664cdac790b10d7526cf18801cc2d146b5b2888945193d",
    );
    let file = ("name=file; filename=a.txt\r\nContent-Type: text/plain", "hello");
    assert_hex(
        digest(MULTIPART, multipart(&[("name=to", "bob"), file])),
        "af5ab7305c9cd11e0f1dc2aafa8177422a655f245cca263cfa0da404b573ad0f",
    );
}

#[test]
fn digests_of_unparsed_bodies_are_stable() {
    assert_hex(
        digest("text/plain", "hello"),
        "2a68af85114d9b9e3267016bb6f8944feba21e0fef7b2a77ce7f0d347b3f8414",
    );
    assert_hex(
        digest_of(&head("", &[]), ""),
        "28043bee7465724f379aae87488a777671fb457dafb9bcd9456a6645a7735143",
    );
    assert_hex(
        digest(JSON, "{"),
        "efbaed97a63c7f1bcfb8f0e59cf3c4daaad177c643ef5acb4a3756ccabded6d5",
    );
    assert_hex(
        digest_of(&head("", &[("content-type", JSON), ("content-encoding", "GZIP")]), "{}"),
        "65439404cc33f68e662f314eb682e00441c05ee0a6e33120968730ed03a8c84b",
    );
}

#[test]
fn exact_and_custom_digests_are_stable() {
    let (head, body) = (head("b=2&a=1", &[("content-type", "Text/Plain")]), Bytes::from("hello"));
    assert_hex(
        Payload::Bytes.digest(&head, &body).unwrap(),
        "899e53f4c30cf5a5f518f43725b50b03f8769a3989f440c8bd6d2f9b453f0656",
    );
    assert_hex(
        Payload::from_fn(|_, body| body.to_vec()).digest(&head, &body).unwrap(),
        "3a2a236ccb7cacfa77316be53665f22e6444fb7d0e544558860ea2f1b04bb89d",
    );
}
