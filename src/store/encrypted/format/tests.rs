use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::format::Notes;
use crate::response::stored::Stored;
use crate::store::Scan;

const ID: RecordId = RecordId::from_bytes([0x1d; 32]);

fn keyring() -> Keyring {
    Keyring::new(std::array::from_fn(|index| index as u8))
}

fn bytes(digits: &str) -> Bytes {
    hex::decode(digits).unwrap().into()
}

struct Vector {
    plain: Bytes,
    /// How many bytes of it may be cut off.
    spare: usize,
    sealed: Bytes,
}

impl Vector {
    fn seal(&self) -> Write {
        let mut write = Write::new(ID, self.plain.clone(), Duration::from_secs(1));
        write.brief -= self.spare;
        keyring().seal(write).unwrap()
    }
}

/// Pending, done, free with a fixed payload, and in doubt. OpenSSL's AES-SIV made the sealed bytes.
fn vectors() -> [Vector; 4] {
    let (owner, series) = (format!("0110{}", "aa".repeat(16)), format!("10{}", "55".repeat(16)));
    let (digest, notes) = (format!("0120{}", "dd".repeat(32)), "016e6f746573");
    let submit = format!("{digest}{series}80b899290100");
    let vector = |plain: String, spare, cover: String, parts: &str| Vector {
        plain: bytes(&plain),
        spare,
        sealed: bytes(&(cover + parts)),
    };
    [
        vector(
            format!("{owner}00{submit}07{notes}"),
            0,
            format!("{owner}0000{series}00000100ff0000000005265c00"),
            "00000063b75a479ecee1d55edf239696c9a3e605f514273ee4ee377070586d4223cacb75e55b59a71e06\
             c94869d7d7fda1e6db0e0a650cc4e6d14706b667fd46cb7c3f7bd804236b192a24c00617654e797edfb1\
             288660201e5212bfe8a56aa1728dc71fb9fecc",
        ),
        vector(
            format!("{owner}01{digest}00c9000063617264"),
            6,
            format!("{owner}0100ff"),
            "000000470d6b06a9597060544ebddd01622f84de0f10e4adbec0c54545cadb2c2b56ca5e4f5288ddfc51\
             e4ce110055eca0b0b7737dc226cf5e04caf6e19e14e7b7252397c068f6d42e7e20a2f62728161fc1efed\
             86401e27006853cf7a16e8c1f0",
        ),
        vector(
            format!("{owner}02{series}{}", "ff".repeat(32)),
            0,
            format!("{owner}0100ff"),
            "0000005473ad6e88c7df43d2e277e8b3da357df06a2091d04de1bc120a4c826cb075b7b412a61d435440\
             25983ed04b46adf89937c36281a2774551a7069392b840c583d3cd80e91a6b12c5d89f9fecbf1875ad50\
             0988b7ee",
        ),
        vector(
            format!("{owner}03{submit}{notes}"),
            0,
            "ff".to_owned(),
            "00000062508cab4078cafb5a0ee72aa30377ea84cba4ce0804ab0532831b5bd88f83e13972c78914f244\
             5ec28d3fcdf36e4ab5838e40eeb1482ee941816a2653824d3b12df27b0971a2b675249f250660a5e6411\
             92bed51e5e7e8b2f936435982aa37a5e81e3",
        ),
    ]
}

#[test]
fn sealed_values_and_ids_are_pinned() {
    for vector in vectors() {
        assert_eq!(hex::encode(vector.seal().value), hex::encode(&vector.sealed));
        assert_eq!(keyring().open(ID, &vector.sealed), Ok(vector.plain.clone()));
        assert_eq!(keyring().open(ID, &vector.plain), Ok(vector.plain));
    }
    let hidden = "5379d5755fa351f4feaf797628158e7480d2ff91d6efa7fbf9f2ed150bcabd6f";
    assert_eq!(keyring().also_reading([1; 32]).hide(ID).to_string(), hidden);
}

#[test]
fn a_value_opens_only_under_its_key_and_id() {
    let key = std::array::from_fn(|index| index as u8);
    for Vector { plain, sealed, .. } in vectors() {
        let other = Keyring::new([1; 32]).also_reading([2; 32]);
        assert_eq!(other.open(ID, &sealed), Err(Unopened));
        assert_eq!(other.also_reading(key).open(ID, &sealed), Ok(plain));
        assert_eq!(keyring().open(RecordId::from_bytes([0x1e; 32]), &sealed), Err(Unopened));
    }
}

#[test]
fn only_a_cut_at_the_brief_length_opens() {
    for vector in vectors() {
        let Write { value, brief, .. } = vector.seal();
        for length in 0..value.len() {
            let cut = value.slice(..length);
            let opened = keyring().open(ID, &cut).ok().filter(|opened| *opened != cut);
            let kept = vector.plain.slice(..vector.plain.len() - vector.spare);
            assert_eq!(opened, (length == brief).then_some(kept));
        }
    }
}

#[test]
fn a_scan_wants_the_same_records() {
    for Vector { plain, sealed, .. } in vectors() {
        assert_eq!(Scan::default().wants(&sealed), Scan::default().wants(&plain));
    }
}

/// Reads the head as version 0.1.0 does, which takes over whatever is free, lapsed or in doubt.
#[test]
fn no_cover_lets_a_released_instance_run_or_replay() {
    for Vector { sealed, .. } in vectors() {
        let Some(head) = sealed.strip_prefix(&[1]) else { continue };
        let (record, rest): (Record, _) = postcard::take_from_bytes(head).unwrap();
        assert!(Stored::decode(&sealed.slice_ref(rest)).is_none() && Notes::decode(rest).is_none());
        match record.state {
            State::Pending { submit, .. } => assert!(!submit.has_lapsed(Duration::ZERO)),
            state => assert_eq!(state, State::Done { payload: None }),
        }
    }
}

proptest! {
    #![proptest_config(crate::fuzzing::config())]

    /// A damaged value is refused, or no longer looks sealed and is passed on untouched.
    #[test]
    fn fuzz_the_opener(
        which in 0..4_usize,
        edits in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..3),
        added in prop_oneof![Just(Vec::new()), prop::collection::vec(any::<u8>(), 1..40)],
    ) {
        let Vector { plain, sealed, .. } = &vectors()[which];
        let mut damaged = [&sealed[..], &added].concat();
        for (place, byte) in edits {
            *place.get_mut(&mut damaged) = byte;
        }
        let damaged = Bytes::from(damaged);
        match keyring().open(ID, &damaged) {
            opened if damaged == sealed => prop_assert_eq!(opened, Ok(plain.clone())),
            Ok(passed) => prop_assert_eq!(passed, damaged),
            Err(Unopened) => {}
        }
    }

    #[test]
    fn fuzz_sealing_any_value(
        which in 0..4_usize,
        head in any::<prop::sample::Index>(),
        rest in prop::collection::vec(any::<u8>(), 0..60),
        brief in any::<prop::sample::Index>(),
    ) {
        let start = &vectors()[which].plain;
        let plain = Bytes::from([&start[..head.index(start.len())], &rest].concat());
        let mut write = Write::new(ID, plain.clone(), Duration::from_secs(1));
        write.brief = brief.index(plain.len() + 1);
        let sealed = keyring().seal(write).unwrap();
        prop_assert_eq!(keyring().open(ID, &sealed.value), Ok(plain));
    }
}
