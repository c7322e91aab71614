//! Random responses, and damaged answers. `scripts/fuzz` runs these for longer.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use crate::engine::Answer;
use crate::response::stored::{Cookies, Draft, Keep, Stored};

/// A status, headers, trailers and a body.
type Whole = (StatusCode, HeaderMap, HeaderMap, Vec<u8>);

/// No name is one that is left out, and the longest need two bytes for their length.
fn fields() -> impl Strategy<Value = HeaderMap> {
    let byte = prop_oneof![Just(b'\t'), b' '..=b'~', 0x80..=u8::MAX];
    let value = prop_oneof![vec(byte.clone(), 0..4), vec(byte, 120..140)];
    vec(("[a-c]|x-[a-z]{120,130}", value), 0..4).prop_map(|fields| {
        let field = |(name, value): (String, Vec<u8>)| {
            (name.parse().unwrap(), HeaderValue::from_bytes(&value).unwrap())
        };
        fields.into_iter().map(field).collect()
    })
}

fn response() -> impl Strategy<Value = Whole> {
    let status = (100..1000_u16).prop_map(|status| StatusCode::from_u16(status).unwrap());
    (status, fields(), fields(), vec(prop_oneof![0..3_u8, any::<u8>()], 0..20))
}

fn encode((status, headers, trailers, body): &Whole) -> Answer {
    let mut head = Response::new(()).into_parts().0;
    (head.status, head.headers) = (*status, headers.clone());
    let keep = Keep { max_body: Some(usize::MAX), cookies: Cookies::Stored };
    Draft::new(&head, keep, 0).whole(body, Some(trailers))
}

fn decode(answer: &[u8]) -> Option<Whole> {
    let Stored { status, content } = Stored::decode(&Bytes::copy_from_slice(answer))?;
    let content = content?;
    Some((status, content.headers, content.trailers.unwrap_or_default(), content.body.into()))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn fuzz_a_response_reads_back_whole_or_as_its_status(response in response()) {
        let Answer { bytes, brief, .. } = encode(&response);
        let cut = Stored::decode(&Bytes::copy_from_slice(&bytes[..brief])).unwrap();
        prop_assert_eq!((cut.status, cut.content.is_none()), (response.0, true));
        prop_assert_eq!(decode(&bytes), Some(response));
    }

    #[test]
    fn fuzz_a_damaged_answer_is_refused_or_read_from_its_own_bytes(
        response in response(),
        damage in vec((any::<Index>(), 0..3_usize, vec(any::<u8>(), 0..3)), 1..4),
    ) {
        let mut bytes = encode(&response).bytes;
        for (at, removed, inserted) in damage {
            let at = at.index(bytes.len() + 1);
            bytes.splice(at..bytes.len().min(at + removed), inserted);
        }
        if let Some((status, headers, trailers, body)) = decode(&bytes) {
            prop_assert!(bytes.starts_with(&status.as_u16().to_be_bytes()));
            prop_assert!(bytes.ends_with(&[&[0], &body[..]].concat()));
            let fields = headers.iter().chain(&trailers);
            let length: usize = fields.map(|(name, value)| 2 + name.as_str().len() + value.len()).sum();
            prop_assert!(4 + length + body.len() <= bytes.len());
        }
    }
}
