//! Runs the scripts in `tests/scenarios`, whose README describes them.

mod hosts;
mod requests;
mod show;
mod world;

use std::fmt::Write;
use std::fs;
use std::path::Path;

use self::world::World;

const INDENT: &str = "    ";

/// The script with each command followed by the output that it really has.
fn play(script: &str) -> String {
    let mut world = None;
    let mut played = String::new();
    for line in script.lines().filter(|line| !line.starts_with(INDENT)) {
        writeln!(played, "{line}").unwrap();
        let words: Vec<&str> = line.split_whitespace().collect();
        match words.as_slice() {
            [] | ["#", ..] => {}
            ["cluster", jobs, options @ ..] => world = Some(World::new(jobs, options)),
            command => {
                let world = world.as_mut().expect("a script begins with `cluster`");
                for output in world.run(command) {
                    writeln!(played, "{INDENT}{output}").unwrap();
                }
            }
        }
    }
    played
}

#[test]
fn every_script_has_the_output_that_it_expects() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/scenarios");
    let mut scripts = 0;
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_none_or(|extension| extension != "txt") {
            continue;
        }
        scripts += 1;
        let script = fs::read_to_string(&path).unwrap();
        let played = play(&script);
        if std::env::var_os("REWRITE_SCENARIOS").is_some() {
            fs::write(&path, played).unwrap();
            continue;
        }
        for (number, (got, expected)) in (1..).zip(played.lines().zip(script.lines())) {
            assert_eq!(got, expected, "at {}:{number}", path.display());
        }
        assert_eq!(played, script, "at the end of {}", path.display());
    }
    assert!(scripts > 0, "no script was found");
}
