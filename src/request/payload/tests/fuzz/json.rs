//! The scanner, against `serde_json`.

use std::fmt;

use proptest::collection::vec;
use proptest::prelude::*;
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};

use super::super::super::json::canonical;
use super::super::{JSON, digest};
use super::{config, equal_digests_mean_equal_values, neighbours};

const PIECES: &[&str] = &[
    "{", "}", "[", "]", "\"", ",", ":", " ", "\n", "\\", "\\u", "\\u0061", "\\ud83d", "\\ude00",
    "0", "1", "-", ".", "e", "a", "#", "null", "\"a\":1,", "\u{feff}", "\u{c}",
];

/// Unlike `serde_json::Value`, it keeps repeated names.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(untagged)]
enum Value {
    Null(()),
    Bool(bool),
    Number(serde_json::Number),
    Text(String),
    Array(Vec<Value>),
    Object(#[serde(deserialize_with = "sorted_members")] Vec<(String, Value)>),
}

fn sorted_members<'de, D: Deserializer<'de>>(object: D) -> Result<Vec<(String, Value)>, D::Error> {
    struct Members;

    impl<'de> Visitor<'de> for Members {
        type Value = Vec<(String, Value)>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
            let mut members = Self::Value::new();
            while let Some(member) = object.next_entry()? {
                members.push(member);
            }
            members.sort_by(|a, b| a.0.cmp(&b.0));
            Ok(members)
        }
    }

    object.deserialize_map(Members)
}

/// Some strings are long enough for their object to be replaced by its hash.
fn document() -> impl Strategy<Value = String> {
    let string = || {
        let tail = r#"([abé😀,:#]|\\["\\/bfnrt]|\\u00[0-7e][0-9aF]|\\ud83d\\uDE00){0,3}"#;
        let run = prop_oneof![8 => Just(0), 3 => 5..18_usize, 1 => 240..260_usize];
        (run, tail).prop_map(|(run, tail)| format!("\"{}{tail}\"", "a".repeat(run)))
    };
    let number = r"-?(0|[1-9][0-9]{0,20})(\.[0-9]{1,3})?([eE][+-]?[0-9])?";
    prop_oneof!["null|true|false", number, string()].prop_recursive(4, 24, 5, move |value| {
        let member = (string(), " ?: ?", value.clone());
        let member = member.prop_map(|(name, colon, value)| name + &colon + &value);
        prop_oneof![
            1 => vec(value, 0..4).prop_map(|items| format!("[{}]", items.join(","))),
            2 => vec(member, 0..6).prop_map(|members| format!("{{{}}}", members.join(", "))),
        ]
    })
}

/// The scanner never evaluates a number, so none is too large for it, as one can be for `serde_json`.
fn is_in_range(text: &[u8]) -> bool {
    let error = serde_json::from_slice::<Value>(text).err();
    !error.is_some_and(|error| error.to_string().starts_with("number out of range"))
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn fuzz_equal_digests_mean_equal_values(mut texts in neighbours(document(), PIECES)) {
        texts.retain(|text| is_in_range(&text.0));
        let read = |text: &[u8]| serde_json::from_slice::<Value>(text).ok();
        for text in &texts {
            prop_assert_eq!(canonical(&text.0).is_some(), read(&text.0).is_some(), "{:?}", text);
        }
        equal_digests_mean_equal_values(&texts, |text| digest(JSON, text), read)?;
    }

    #[test]
    fn fuzz_the_order_of_members_counts_within_a_name_alone(
        members in vec(("[ab]{0,2}|a{7,9}b?", document()), 2..6),
    ) {
        let object = |members: &[(String, String)]| {
            let members = members.iter().map(|(name, value)| format!("\"{name}\":{value}"));
            format!("{{{}}}", members.collect::<Vec<_>>().join(","))
        };
        let mut swapped = members.clone();
        swapped.swap(0, 1);
        let [one, other] = [object(&members), object(&swapped)];
        let read = |text: &str| serde_json::from_str::<Value>(text).unwrap();
        if members[0].0 != members[1].0 {
            prop_assert_eq!(digest(JSON, &one), digest(JSON, &other));
        } else if read(&one) != read(&other) {
            prop_assert_ne!(digest(JSON, &one), digest(JSON, &other));
        }
    }
}
