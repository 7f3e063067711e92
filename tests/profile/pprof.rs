//! A reader of pprof profiles for the other tests. It knows only the wire format and the field
//! numbers of `profile.proto`, so it shares no declarations, and no mistakes, with the writer.

use prost::encoding::{WireType, decode_key, decode_varint};

/// All the values of the field `wanted` in `message`: first those that are numbers, and then those
/// that are byte strings or nested messages.
fn field(mut message: &[u8], wanted: u32) -> (Vec<u64>, Vec<&[u8]>) {
    let mut found = (Vec::new(), Vec::new());
    while !message.is_empty() {
        let (tag, wire_type) = decode_key(&mut message).unwrap();
        let number = decode_varint(&mut message).unwrap();
        if wire_type == WireType::LengthDelimited {
            found.1.extend(message.split_off(..number as usize).filter(|_| tag == wanted));
        } else if tag == wanted {
            found.0.push(number);
        }
    }
    found
}

fn number(message: &[u8], tag: u32) -> u64 {
    field(message, tag).0.pop().unwrap_or(0)
}

fn packed(message: &[u8], tag: u32) -> Vec<u64> {
    let mut bytes = field(message, tag).1.pop().unwrap_or_default();
    std::iter::from_fn(|| decode_varint(&mut bytes).ok()).collect()
}

/// The profile's samples, sorted, each as text of the form `count bytes label=text.. file:line..`.
pub(crate) fn samples(profile: &[u8]) -> Vec<String> {
    let strings = field(profile, 6).1;
    let text = |message, tag| str::from_utf8(strings[number(message, tag) as usize]).unwrap();
    let pair = |message| format!("{}={}", text(message, 1), text(message, 2));
    let by_id = |tag, id| field(profile, tag).1.into_iter().find(|it| number(it, 1) == id).unwrap();
    let place = |id| {
        let line = field(by_id(4, id), 4).1[0];
        format!("{}:{}", text(by_id(5, number(line, 1)), 4), number(line, 2))
    };
    let types: Vec<_> = field(profile, 1).1.into_iter().map(pair).collect();
    assert_eq!(types, ["allocations=count", "space=bytes"]);
    assert_eq!(strings[0], b"");
    let describe = |sample| {
        let values = packed(sample, 2).into_iter().map(|value| value.to_string());
        let words = values.chain(field(sample, 3).1.into_iter().map(pair));
        words.chain(packed(sample, 1).into_iter().map(place)).collect::<Vec<_>>().join(" ")
    };
    let mut samples: Vec<_> = field(profile, 2).1.into_iter().map(describe).collect();
    samples.sort();
    samples
}
