//! The lines that the launcher and the tasks' Python exchange; `sitecustomize.py` describes them.

use std::collections::BTreeMap;

use crate::launcher::process::Variables;

const SHARED_BYTES: usize = 256 << 10;
const SHARED_VALUE_BYTES: usize = 28;
const SECRETS: [&str; 5] = ["AUTH", "KEY", "PASS", "SECRET", "TOKEN_"];
/// The variables of these libraries are settings. Any other is shared only as a switch or a small number.
const LIBRARIES: [&str; 8] = [
    "CUDA_", "GLOO_", "JAX_", "MKL_", "NCCL_", "OMP_", "PYTORCH_", "TORCH_",
];
const SWITCHES: [&str; 7] = ["", "false", "no", "off", "on", "true", "yes"];

fn is_plain(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_.,:=+-".contains(&byte)
}

fn escape(word: &str) -> String {
    let escape = |byte: u8| match is_plain(byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02x}"),
    };
    word.bytes().map(escape).collect()
}

/// The line that releases a standby which was started with `earlier`.
pub fn release(earlier: &Variables, variables: &Variables) -> String {
    let [earlier, variables] =
        [earlier, variables].map(|it| BTreeMap::from_iter(it.iter().cloned()));
    let gone = earlier.keys().filter(|name| !variables.contains_key(*name));
    let mut changes = Vec::from_iter(gone.map(|name| format!("unset {name}")));
    changes.extend(
        variables
            .iter()
            .map(|(name, value)| format!("set {name} {}", escape(value))),
    );
    changes.join("\t") + "\n"
}

fn is_setting(name: &str, value: &str) -> bool {
    let name = name.to_ascii_uppercase() + "_";
    let is_simple =
        value.parse::<u8>().is_ok() || SWITCHES.iter().any(|it| value.eq_ignore_ascii_case(it));
    let is_librarys =
        LIBRARIES.iter().any(|it| name.starts_with(it)) && value.len() <= SHARED_VALUE_BYTES;
    (is_simple || is_librarys) && !SECRETS.iter().any(|it| name.contains(it))
}

/// What may pass between hosts: modules' names, and settings that can be no secret, path or command.
/// The first that may not ends the notes, since later imports may depend on it. Both ends apply this.
pub fn shareable(notes: &str) -> String {
    let mut shared = String::new();
    for line in notes
        .split_inclusive('\n')
        .filter_map(|it| it.strip_suffix('\n'))
    {
        let words = Vec::from_iter(line.split(' '));
        let may_pass = match words[..] {
            ["file" | "path", ..] => continue,
            ["import", module] => !["antigravity", "__main__"]
                .iter()
                .any(|it| module.contains(it)),
            ["set", name, value] => is_setting(name, value),
            ["unset", _] | ["joined"] => true,
            _ => false,
        };
        if !may_pass
            || !words.concat().bytes().all(is_plain)
            || shared.len() + line.len() > SHARED_BYTES
        {
            break;
        }
        shared += line;
        shared.push('\n');
    }
    shared
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notes_are_shared_up_to_the_first_secret_path_or_program() {
        let start = "set TOKENIZERS_PARALLELISM false\nset NCCL_DEBUG WARN\nimport torch\n";
        for line in [
            "set HF_TOKEN a",
            "set db_password a",
            "set MYSQL_PWD hunter2",
            "set PIN 4711",
            "set HOME %2fx",
            "import pip.__main__",
            "run x",
        ] {
            let notes = format!("file %2ft.py 1\n{start}{line}\nimport numpy\n");
            assert_eq!(shareable(&notes), start, "{line}");
        }
        assert_eq!(shareable("import a\nimport tor"), "import a\n");
    }
}
