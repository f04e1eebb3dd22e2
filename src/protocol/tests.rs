//! PROTOCOL.md's examples, and seeded properties of the codec.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::io::Read;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::cluster::ranks::{RankSet, Run};
use crate::error::Code;
use crate::internal::exercise_decoders;
use crate::protocol::token::{Prover, Token};

struct Example {
    /// Which type of message it is.
    kind: &'static str,
    name: &'static str,
    frame: Vec<u8>,
}

fn examples() -> Vec<Example> {
    let (_, block) = include_str!("../../PROTOCOL.md")
        .split_once("```frames\n")
        .unwrap();
    let mut examples: Vec<Example> = Vec::new();
    for line in block.lines().take_while(|line| *line != "```") {
        if line.starts_with(' ') {
            let frame = &mut examples.last_mut().unwrap().frame;
            let digits = line.replace(' ', "");
            for at in (0..digits.len()).step_by(2) {
                frame.push(u8::from_str_radix(&digits[at..at + 2], 16).unwrap());
            }
        } else {
            let mut words = line.split([' ', ':']);
            examples.push(Example {
                kind: words.next().unwrap(),
                name: words.next().unwrap(),
                frame: Vec::new(),
            });
        }
    }
    examples
}

/// Gives a few bytes at a time.
struct Trickle<'a>(&'a [u8], usize);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let most = buffer.len().min(self.1);
        self.0.read(&mut buffer[..most])
    }
}

fn read_frame(reader: &mut FrameReader, source: &mut Trickle<'_>) -> (Vec<u8>, Vec<u8>) {
    let (fields, payload) = reader.header(source, usize::MAX).unwrap();
    (
        reader.whole_body(source, fields).unwrap(),
        reader.whole_body(source, payload).unwrap(),
    )
}

fn round_trip<T: Wire + Debug>(name: &str, frame: &[u8]) {
    let (fields, payload) = read_frame(&mut FrameReader::default(), &mut Trickle(frame, 1));
    let message: T = decode(&fields).unwrap_or_else(|error| panic!("{name}: {error}"));
    assert!(
        format!("{message:?}")
            .trim_start_matches("(1, ")
            .starts_with(name),
        "{message:?} is no {name}"
    );
    assert_eq!(
        [frame_head(&message, payload.len()), payload].concat(),
        frame,
        "{name}"
    );
    // Only a message with optional fields may end early.
    for end in 0..fields.len() {
        if let Ok(shorter) = decode::<T>(&fields[..end]) {
            let lacks_only_those =
                name.starts_with("Heartbeat") && encode(&shorter) == fields[..end];
            assert!(lacks_only_those, "{name} decodes when cut short");
        }
    }
    assert!(
        decode::<T>(&[&fields[..], &[0]].concat()).is_err(),
        "{name} takes trailing bytes"
    );
}

/// The payload of a Done, as the fields of a frame of its own.
fn payload_of_done(frame: &[u8]) -> Vec<u8> {
    let (fields, payload) = read_frame(&mut FrameReader::default(), &mut Trickle(frame, 1));
    assert_eq!(decode(&fields), Ok(Reply::Done));
    let length = payload.len() as u32;
    [encode(&(4 + length, length)), payload].concat()
}

#[test]
fn every_example_decodes_and_encodes_again() {
    for Example { kind, name, frame } in examples() {
        match kind {
            "hello" => round_trip::<Hello>(name, &frame),
            "handshake" => round_trip::<Handshake>(name, &frame),
            "heartbeat" => round_trip::<Heartbeat>(name, &frame),
            "response" => round_trip::<HeartbeatResponse>(name, &frame),
            "request" => round_trip::<(u64, Request)>(name, &frame),
            "reply" => round_trip::<Reply>(name, &frame),
            "up" => round_trip::<link::Up>(name, &frame),
            "own" => round_trip::<(u64, link::OwnRequest)>(name, &frame),
            "down" => round_trip::<link::Down>(name, &frame),
            "admission" => round_trip::<hosts::Admission>(name, &payload_of_done(&frame)),
            "order" => round_trip::<hosts::Order>(name, &payload_of_done(&frame)),
            _ => panic!("{kind}"),
        }
    }
}

#[test]
fn every_message_has_an_example() {
    fn tags<T: Wire>() -> BTreeSet<u8> {
        (0..=255)
            .filter(|tag| {
                decode::<T>(&[*tag])
                    .err()
                    .is_none_or(|error| error.code() != Code::Unimplemented)
            })
            .collect()
    }
    let shown = |kind, at: usize| {
        BTreeSet::from_iter(
            examples()
                .iter()
                .filter(|example| example.kind == kind)
                .map(|example| example.frame[at]),
        )
    };
    assert_eq!(
        [tags::<Handshake>(), tags::<Request>(), tags::<Reply>()],
        [
            shown("handshake", 8),
            shown("request", 16),
            shown("reply", 8)
        ]
    );
    assert_eq!(tags::<hosts::Order>(), shown("order", 9));
    assert_eq!(tags::<link::Up>(), shown("up", 8));
    assert_eq!(tags::<link::OwnRequest>(), shown("own", 16));
    assert_eq!(tags::<link::Down>(), shown("down", 8));
}

#[test]
fn the_examples_span_has_the_weight_that_its_heading_says() {
    let heartbeats = examples().into_iter().filter(|it| it.kind == "heartbeat");
    let spans = heartbeats.flat_map(|it| decode::<Heartbeat>(&it.frame[8..]).unwrap().spans);
    assert_eq!(Vec::from_iter(spans.map(|span| span.weight)), [4]);
}

#[test]
fn the_examples_proofs_are_right() {
    let examples = examples();
    let token = Token::new("secret").unwrap();
    let [hello, challenge, response, welcome] =
        [0, 1, 2, 3].map(|place| &examples[place].frame[8..]);
    assert_eq!(
        token.prove(Prover::Client, &challenge[1..], hello),
        response[1..]
    );
    assert_eq!(
        token.prove(Prover::Coordinator, &challenge[1..], hello),
        welcome[2..34]
    );
}

#[test]
fn a_hello_is_taken_if_its_range_has_this_version() {
    let fields = &examples()[0].frame[8..];
    let offering = |oldest: u16, newest: u16, appended: &[u8]| {
        let range = encode(&(oldest, newest));
        decode::<Hello>(&[&fields[..6], &range, &fields[10..], appended].concat())
    };
    let hello = Ok(decode(fields).unwrap());
    assert_eq!(offering(1, 2, &[]), hello);
    // A later version may append fields.
    assert_eq!(offering(2, u16::MAX, &[1, 2, 3]), hello);
    for (oldest, newest, theirs) in [(1, 1, "version 1 "), (3, 4, "versions 3 to 4 ")] {
        let refusal = offering(oldest, newest, &[]).unwrap_err().to_string();
        for words in [theirs, "the coordinator version 2", "install the same"] {
            assert!(refusal.contains(words), "{refusal}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7470), failure_persistence: None, ..Default::default() })]

    #[test]
    fn damaged_frames_never_panic(changes in vec(any::<(usize, u8)>(), 1..4)) {
        static FRAMES: std::sync::LazyLock<Vec<Vec<u8>>> = std::sync::LazyLock::new(|| examples().into_iter().map(|example| example.frame).collect());
        for mut frame in FRAMES.clone() {
            let length = frame.len();
            for (at, byte) in &changes {
                frame[at % length] = *byte;
            }
            exercise(&frame);
        }
    }

    #[test]
    fn any_text_is_read_or_refused(text in r"[\[\]:,=/ .0-9a-z%é\x1b-]{0,24}") {
        exercise_decoders(text.as_bytes());
    }

    #[test]
    fn frames_survive_any_splitting(lengths in vec(prop_oneof![9 => 0..900usize, 1 => 60_000..70_000usize], 1..5), chunk in 7..5000usize) {
        let frames = Vec::from_iter(lengths.iter().map(|length| (*length as u64, Vec::from_iter((0..*length).map(|at| at as u8)))));
        let mut stream = Vec::new();
        for (fields, payload) in &frames {
            write_frame(&mut stream, &frame_head(fields, payload.len()), payload.chunks(50)).unwrap();
        }
        let (mut reader, mut source) = (FrameReader::default(), Trickle(&stream, chunk));
        for (fields, payload) in frames {
            prop_assert_eq!(read_frame(&mut reader, &mut source), (encode(&fields), payload));
        }
    }

    #[test]
    fn a_set_of_ranks_has_one_form(shapes in vec((1..4u32, 1..7u32, 1..4u32), 0..6)) {
        let (mut runs, mut ranks) = (Vec::new(), Vec::new());
        for (gap, count, step) in shapes {
            let first = ranks.last().map_or(0, |last| last + gap);
            runs.push(Run { first, count, step });
            ranks.extend((0..count).map(|place| first + place * step));
        }
        let set = RankSet::from_runs(&runs).unwrap();
        prop_assert_eq!(&set, &ranks.iter().rev().copied().collect());
        prop_assert_eq!(&set, &ranks.iter().copied().collect());
        prop_assert_eq!(&set, &ranks.iter().flat_map(|rank| [*rank; 2]).collect());
        prop_assert!(set.iter().eq(ranks.iter().copied()) && set.len() == ranks.len());
        prop_assert!((0..150).all(|rank| set.position(rank) == ranks.iter().position(|member| *member == rank)));
    }
}
